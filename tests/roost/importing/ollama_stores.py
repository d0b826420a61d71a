"""Writes Ollama stores directly, for cases that the Ollama in test_real_ollama.py cannot make."""

import hashlib
import json

CHATML = (
    "{{- range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n"
    "{{ end }}<|im_start|>assistant\n"
)


def write_model(store, path, **layers):
    """`path` is HOST/OWNER/MODEL/TAG. A layer is bytes, text, or a value for JSON."""
    listed = []
    for kind, content in layers.items():
        content = content if isinstance(content, bytes | str) else json.dumps(content)
        content = content.encode() if isinstance(content, str) else content
        digest = hashlib.sha256(content).hexdigest()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        (store / "blobs" / f"sha256-{digest}").write_bytes(content)
        listed.append(
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
        )
    manifest = store / "manifests" / path
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return manifest
