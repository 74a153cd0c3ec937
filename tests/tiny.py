"""Tiny random models, made by the upstream libraries, and text in their vocabulary."""

import json
import random
import shutil
import tempfile
from pathlib import Path

WORDS = [f"w{number}" for number in range(200)]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "query", "passage", ":", *WORDS]
STELLA_CONFIG = {
    "architectures": ["NewModel"],
    "attention_probs_dropout_prob": 0.0,
    "auto_map": {"AutoConfig": "configuration.NewConfig", "AutoModel": "modeling.NewModel"},
    "hidden_act": "gelu",
    "hidden_dropout_prob": 0.1,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "layer_norm_eps": 1e-12,
    "layer_norm_type": "layer_norm",
    "logn_attention_clip1": False,
    "logn_attention_scale": False,
    "max_position_embeddings": 8192,
    "model_type": "new",
    "num_attention_heads": 16,
    "num_hidden_layers": 24,
    "pack_qkv": True,
    "pad_token_id": 0,
    "position_embedding_type": "rope",
    "rope_scaling": {"factor": 2.0, "type": "ntk"},
    "rope_theta": 160000,
    "torch_dtype": "float32",
    "type_vocab_size": 2,
    "unpad_inputs": True,
    "use_memory_efficient_attention": True,
    "vocab_size": 30528,
}
"""Of NovaSearch/stella_en_400M_v5."""
QWEN3_CONFIG = {
    "attention_bias": False,
    "head_dim": 128,
    "hidden_act": "silu",
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "max_position_embeddings": 32768,
    "max_window_layers": 28,
    "model_type": "qwen3",
    "num_attention_heads": 16,
    "num_hidden_layers": 28,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-6,
    "rope_scaling": None,
    "rope_theta": 1000000,
    "sliding_window": None,
    "tie_word_embeddings": True,
    "use_sliding_window": False,
    "vocab_size": 151669,
}
"""Of Qwen/Qwen3-Embedding-0.6B."""
STELLA_PROMPT = "Instruct: w1 w2 w3\nQuery: "
QWEN3_PROMPT = "Instruct: w1 w2 w3\nQuery:"
_SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "max_position_embeddings": 128,
}


def texts(count, longest=40, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(2, longest))) for _ in range(count)]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_tensors(folder):
    from criticr_jax.models.tensor_files import StoredTensors

    return dict(StoredTensors(folder))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def random_network(kind, seed=0, **config):
    import torch
    import transformers

    torch.manual_seed(seed)
    model_class = getattr(transformers, kind)
    network = model_class(model_class.config_class(**config))
    # Biases and norms start as constants, which would hide a swap of two of them.
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return network


def make_tokenizer(kind, max_length):
    import tokenizers
    import transformers

    if kind.startswith("XLMRoberta"):
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", "東", *(f"▁{word}" for word in WORDS)]
        vocabulary = [(piece, -1.0) for piece in (*pieces, "<mask>")]
        return transformers.XLMRobertaTokenizer(vocab=vocabulary, model_max_length=max_length)
    if not kind.startswith(("Roberta", "Qwen3")):
        vocabulary = {word: number for number, word in enumerate(VOCABULARY)}
        return transformers.BertTokenizer(vocab=vocabulary, model_max_length=max_length)
    is_qwen = kind.startswith("Qwen3")
    specials = ["<|endoftext|>"] if is_qwen else ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    pieces = [*specials, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "Ġw"]
    tokenizer = (transformers.Qwen2Tokenizer if is_qwen else transformers.RobertaTokenizer)(
        vocab={piece: number for number, piece in enumerate(pieces)},
        merges=[("Ġ", "w")],
        model_max_length=max_length,
    )
    if is_qwen:
        tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)]
        )
    return tokenizer


def write_transformer(folder, kind="BertModel", *, seed=0, max_length=48, **config):
    tokenizer = make_tokenizer(kind, max_length)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 128}
    if kind.startswith("Distil"):
        sizes |= {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48, "attention_dropout": 0}
    else:
        sizes |= _SIZES | {"attention_probs_dropout_prob": 0}
    if "Roberta" in kind:
        sizes |= {"type_vocab_size": 1, "layer_norm_eps": 1e-5}
    random_network(kind, seed, **sizes | config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_modules(folder, pooling, prompts, last=("2_Normalize", "Normalize")):
    """The files of sentence-transformers 3, in which the real models were saved."""
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), last]
    write_json(
        folder / "modules.json",
        [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (path, kind) in enumerate(modules)
        ],
    )
    width = json.loads((folder / "config.json").read_text())["hidden_size"]
    flags = {"pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": width, **flags})
    write_json(folder / "config_sentence_transformers.json", {"prompts": prompts})
    return folder


def write_stella(folder, *, seed=0, max_length=48, head_widths=(24, 16), **sizes):
    """Stella's own layout. modules.json lists the first head; `sizes` are keys of config.json."""
    import safetensors.torch
    import torch

    config = STELLA_CONFIG | _SIZES | {"vocab_size": len(VOCABULARY)} | sizes
    # transformers packs the tensors itself as it saves them.
    random_network("GteModel", seed, **_native_gte(config)).save_pretrained(folder)
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    assert any(name.endswith("up_gate_proj.weight") for name in tensors)
    width = config["hidden_size"]
    tensors["pooler.dense.weight"] = torch.randn(width, width)
    tensors["pooler.dense.bias"] = torch.randn(width)
    prefixed = {"new." + name.removeprefix("new."): tensor for name, tensor in tensors.items()}
    safetensors.torch.save_file(prefixed, folder / "model.safetensors", {"format": "pt"})
    write_json(folder / "config.json", config)
    for name in ("configuration.py", "modeling.py"):
        (folder / name).write_text(f"raise SystemExit('{name} was run')\n")
    make_tokenizer("Bert", 512).save_pretrained(folder)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": max_length})
    for outputs in head_widths:
        head = folder / f"2_Dense_{outputs}"
        identity = {"bias": True, "activation_function": "torch.nn.modules.linear.Identity"}
        write_json(head / "config.json", {"in_features": width, "out_features": outputs} | identity)
        module = torch.nn.ModuleDict({"linear": torch.nn.Linear(width, outputs)})
        torch.save(module.state_dict(), head / "pytorch_model.bin")
    prompts = {"s2s_query": "Instruct: w9\nQuery: ", "s2p_query": STELLA_PROMPT}
    return write_modules(folder, "mean_tokens", prompts, (f"2_Dense_{head_widths[0]}", "Dense"))


def _native_gte(stella):
    """The config under which transformers' GteModel computes what Stella's own code does."""
    factor = stella["rope_scaling"]["factor"]
    head_width = stella["hidden_size"] // stella["num_attention_heads"]
    rope = {"rope_theta": stella["rope_theta"] * factor, "factor": factor ** (2 / head_width)}
    own = ("architectures", "auto_map", "model_type", "rope_scaling", "rope_theta", "unpad_inputs")
    shared = {key: value for key, value in stella.items() if key not in own}
    return shared | {"rope_parameters": {"rope_type": "linear", **rope}}


def write_qwen3(folder, kind="Qwen3Model", *, seed=0, max_length=96, shard_size="1GB", **sizes):
    """Qwen3-Embedding's layout. Its tokens are bytes; `sizes` are keys of config.json."""
    tokenizer = make_tokenizer(kind, max_length)
    heads = {"num_key_value_heads": 2, "head_dim": 16}
    config = QWEN3_CONFIG | _SIZES | heads | {"vocab_size": len(tokenizer)} | sizes
    random_network(kind, seed, **config).save_pretrained(folder, max_shard_size=shard_size)
    write_json(folder / "config.json", config)
    tokenizer.save_pretrained(folder)
    # The real one keeps its language model's template, which plays no part in an embedding.
    edit_json(folder / "tokenizer_config.json", chat_template="[user]{{ messages[0].content }}")
    return write_modules(folder, "lasttoken", {"query": QWEN3_PROMPT, "document": ""})


def write_embedder(
    folder, *, pooling="mean", include_prompt=True, dense=(), prompts=None, **options
):
    import sentence_transformers
    from sentence_transformers.sentence_transformer import modules

    transformer = modules.Transformer(str(write_transformer(folder / "plain", **options)))
    width = transformer.auto_model.config.hidden_size
    stack = [transformer, modules.Pooling(width, pooling, include_prompt=include_prompt)]
    for outputs, activation in dense:
        stack.append(modules.Dense(width, outputs, activation_function=activation))
        width = outputs
    sentence_transformers.SentenceTransformer(
        modules=[*stack, modules.Normalize()], prompts=prompts, device="cpu"
    ).save(str(folder / "st"), create_model_card=False)
    return folder / "st"


def reference(folder):
    """A folder in Stella's layout is opened as transformers' own GteModel, with no remote code."""
    import sentence_transformers

    path = Path(folder) / "config.json"
    config = json.loads(path.read_text()) if path.exists() else {}
    if config.get("model_type") != "new":
        return sentence_transformers.SentenceTransformer(str(folder), device="cpu")
    with tempfile.TemporaryDirectory() as scratch:
        native = shutil.copytree(folder, Path(scratch, "native"))
        write_json(native / "config.json", _native_gte(config) | {"model_type": "gte"})
        return reference(native)


def write_chat_tokenizer(folder):
    """One token for each byte, and a BOS token that both the template and `encode` would add."""
    import tokenizers
    import transformers

    alphabet = ["<s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    template = "{{ bos_token }}[user]{{ messages[0].content }}[assistant]"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", chat_template=template
    ).save_pretrained(folder)
    return folder


def pair_rows(count, seed=0):
    """Rows with 0 to 3 hard negatives."""
    queries, passages = texts(count, 8, seed), iter(texts(4 * count, 40, seed + 1))
    return [
        {"query": query, "pos": [next(passages)], "neg": [next(passages) for _ in range(row % 4)]}
        for row, query in enumerate(queries)
    ]


def question_rows(count, seed=0):
    """The mock LLM answers these correctly."""
    return [
        {"id": f"q{row}", "question": text, "golden_answers": [text.split()[-1]]}
        for row, text in enumerate(
            f"{text} w{n % 200}" for n, text in enumerate(texts(count, 8, seed))
        )
    ]
