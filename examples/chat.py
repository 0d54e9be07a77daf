"""A chat that takes a message a line: chat.py MODEL MAX_TOKENS SEED"""

import sys

import nibble

model, max_tokens, seed = sys.argv[1:]
session = nibble.Session(model)
messages = []
for line in sys.stdin:
    messages.append({"role": "user", "content": line.removesuffix("\n")})
    stream = session.chat(messages, max_tokens=int(max_tokens), seed=int(seed))
    for text in stream:
        print(text, end="", flush=True)
    print(flush=True)
    answer = stream.result()
    messages.append({"role": "assistant", "content": answer.text})
    print(f"answer: {len(answer.tokens)} tokens", file=sys.stderr)
