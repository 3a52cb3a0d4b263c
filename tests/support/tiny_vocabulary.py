"""The tokens and the chat template of all tiny models, in SentencePiece's style."""

import string

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "[{{ m.role }}] {{ m.content | trim }}{{ eos_token }}"
    "{% endfor %}[assistant]"
)
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
PIECES = ["▁", *string.ascii_lowercase, "▁a", "▁h", "▁hi", "x" * 200]
IDS = {token: index for index, token in enumerate(["<unk>", "<s>", "</s>", *BYTES, *PIECES])}
