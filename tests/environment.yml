# Test frameworks, linters and the oracles that nibble is compared with. `make test` installs it into build/oracles.
channels: [conda-forge]
dependencies:
  - doctest=2.5.2
  - rapidcheck=2023.4.13
  - llama.cpp ==9222 cpu*
  - python=3.12
  - pip
  - pytorch-cpu=2.13.0
  - pip:
      - anthropic==2.25.0
      - compressed-tensors==0.21.0
      - gguf==0.19.0
      - jinja2==3.1.6
      - jsonschema==4.26.0
      - mypy==2.5.0
      - nanobind==2.12.0
      - openai==3.77.0
      - pytest==9.2.0
      - ruff==0.17.8
      - safetensors==0.8.0
      - sglang-router==0.3.2
      - tokenizers==0.23.3
      - transformers==5.27.1
      - types-PyYAML==6.0.12.20261230
# Its modules need only what is above; its own requirements serve a benchmark script.
pip-without-dependencies: [dflash==0.1.0]
