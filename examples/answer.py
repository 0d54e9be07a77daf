"""Streams a model's greedy answer to a question: answer.py MODEL QUESTION MAX_TOKENS"""

import sys

import nibble

model, question, max_tokens = sys.argv[1:]
stream = nibble.Session(model).chat(question, temperature=0, max_tokens=int(max_tokens))
for text in stream:
    print(text, end="", flush=True)
print()
answer = stream.result()
print(f"{len(answer.tokens)} tokens in {answer.prompt_ms:.3f} + {answer.decode_ms:.3f} ms", file=sys.stderr)
