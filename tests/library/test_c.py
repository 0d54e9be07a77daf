"""The C interface, from C, against the commands."""

import json
import subprocess
from pathlib import Path


def test_c_gets_the_commands_results(build, nibble, tiny, tmp_path):
    here = Path(__file__).parent
    flags = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", f"-I{here.parents[1] / 'include'}"]
    library = [build / "libnibble.so", f"-Wl,-rpath,{build}"]
    subprocess.run(["cc", *flags, here / "c_interface.c", *library, "-o", tmp_path / "program"], check=True)
    result = subprocess.run([tmp_path / "program", tiny, tmp_path / "c.gguf"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")

    sampling = ["--temperature", 1.5, "--top-k", 50, "--top-p", 0.8, "--min-p", 0.01, "--repeat-penalty", 1.5]
    sampling += ["--presence-penalty", -1, "--frequency-penalty", 2, "--seed", 7]
    answer = nibble("run", tiny, "-p", "Hello", "-n", 12, "--ignore-eos", "--device", "cpu", "--json", *sampling)
    assert list(map(int, result.stdout.split())) == json.loads(answer.stdout)["token_ids"]
    nibble("quantize", tiny, tmp_path / "command.gguf", "--type", "q8_0")
    assert (tmp_path / "c.gguf").read_bytes() == (tmp_path / "command.gguf").read_bytes()


def test_the_shared_library_exports_only_its_interface(build):
    listing = subprocess.check_output(["nm", "-DC", "--defined-only", "-j", build / "libnibble.so"], text=True)
    headers = "".join(path.read_text() for path in (Path(__file__).parents[2] / "include/nibble").iterdir())
    names = [line.split("(")[0].split("[")[0].split("::")[-1] for line in listing.splitlines()]
    assert "nibble_generate" in names
    assert [name for name in names if f" {name}(" not in headers] == []
