"""A Granite model of random weights, small enough to convert and serve in a moment, and a mock hub."""

import hashlib
import json

import numpy as np

WIDTH, HEADS = 64, 2
CONFIG = {
    "model_type": "granitemoehybrid",
    "layer_types": ["attention"],
    "position_embedding_type": "rope",
    "hidden_act": "silu",
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "hidden_size": WIDTH,
    "shared_intermediate_size": WIDTH,
    "vocab_size": 260,
    "max_position_embeddings": 512,
    "rope_theta": 10000,
    "rms_norm_eps": 1e-5,
    "attention_multiplier": 0.1,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
    "bos_token_id": 257,
    "eos_token_id": 257,
}


def weights():
    random = np.random.default_rng(0)
    shapes = {"embed_tokens": (260, WIDTH), "norm": (WIDTH,)}
    layer = {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
    layer |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    layer |= {"shared_mlp.input_linear": (2 * WIDTH, WIDTH), "shared_mlp.output_linear": (WIDTH, WIDTH)}
    shapes |= {f"layers.0.{name}": shape for name, shape in layer.items()}
    made = {f"model.{name}.weight": random.normal(size=shape).astype("<f4") for name, shape in shapes.items()}
    # Only letters can win, so that a greedy reply is always valid text.
    embeddings = made["model.embed_tokens.weight"]
    embeddings[: ord("a")] = embeddings[ord("z") + 1 :] = 0
    return made


def files(**config):
    table, data = {}, b""
    for name, tensor in weights().items():
        raw = (tensor.view("<u4") >> 16).astype("<u2").tobytes()
        table[name] = {
            "dtype": "BF16",
            "shape": tensor.shape,
            "data_offsets": [len(data), len(data) + len(raw)],
        }
        data += raw
    head = json.dumps(table).encode()
    # Byte-level BPE spells each unprintable byte as a character from 256 up.
    stand_ins = iter(range(256, 512))
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    vocab = {chr(byte if byte in printable else next(stand_ins)): byte for byte in range(256)} | {"ab": 256}
    added = [{"id": 257, "content": "<|end_of_text|>", "special": True}]
    tokenizer = {"model": {"vocab": vocab, "merges": [["a", "b"]]}, "added_tokens": added}
    return {
        "config.json": json.dumps(CONFIG | config).encode(),
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "chat_template.jinja": b"{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}bot:",
        "model.safetensors": len(head).to_bytes(8, "little") + head + data,
    }


def save(folder, **config):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files(**config).items():
        (folder / name).write_bytes(content)
    return folder


def hub(repositories):
    """A `MockServer` handler for as much of the model hub's API as a download uses."""
    commit = "a" * 40

    def handler(request):
        path = request.path.partition("?")[0]
        for name, content in repositories.items():
            if path == f"/api/models/{name}":
                listing = [{"rfilename": file} for file in content]
                return json.dumps({"id": name, "sha": commit, "siblings": listing}).encode()
            if data := content.get(path.removeprefix(f"/{name}/resolve/{commit}/")):
                headers = {"x-repo-commit": commit, "etag": hashlib.sha256(data).hexdigest()}
                return 200, headers | {"content-length": len(data)}, data if request.method == "GET" else b""
        return 404, {"x-error-code": "RepoNotFound"}, b"{}"

    return handler
