"""Download SmolLM2-135M-Instruct and write it as an 8-bit GGUF, without torch.

Usage: python smollm2_to_gguf.py OUT.gguf
"""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download_json(name: str) -> Any:
    return json.loads(Path(hf_hub_download(REPOSITORY, name)).read_bytes())


def add_architecture(out: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    out.add_name(REPOSITORY.partition("/")[2])
    out.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_vocab_size(config["vocab_size"])
    out.add_rope_freq_base(config["rope_theta"])
    out.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])


def add_tokenizer(out: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    tokenizer = download_json("tokenizer.json")
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(sorted(ids, key=ids.get))
    out.add_token_types(
        [gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in range(len(ids))]
    )
    out.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)
    out.add_chat_template(download_json("tokenizer_config.json")["chat_template"])


def add_tensors(out: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    # numpy has no bfloat16, so the safetensors file is read directly.
    raw = np.memmap(hf_hub_download(REPOSITORY, "model.safetensors"), mode="r")
    data_start = 8 + int.from_bytes(bytes(raw[:8]), "little")
    tensors = json.loads(bytes(raw[8:data_start]))
    tensors.pop("__metadata__", None)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in tensors.items():
        begin, end = (data_start + offset for offset in tensor["data_offsets"])
        widened = np.asarray(raw[begin:end]).view("<u2").astype("<u4") << 16
        weights = widened.view("<f4").reshape(tensor["shape"])
        if count := heads.get(name.split(".")[-2]):  # llama.cpp's rotary layout
            halves = weights.reshape(count, 2, -1, weights.shape[1])
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        gguf_name = str(names.get_name(name, try_suffixes=(".weight",)))
        if weights.ndim == 1:
            out.add_tensor(gguf_name, weights)
        else:
            q8 = gguf.GGMLQuantizationType.Q8_0
            out.add_tensor(gguf_name, gguf.quants.quantize(weights, q8), raw_dtype=q8)


def main(target: str) -> None:
    config = download_json("config.json")
    out = gguf.GGUFWriter(target, "llama")
    add_architecture(out, config)
    add_tokenizer(out, config)
    add_tensors(out, config)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    main(sys.argv[1])
