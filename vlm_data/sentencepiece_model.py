"""A SentencePiece `tokenizer.model` as a Hugging Face tokenizer, for checkpoints whose own class is remote code."""

from pathlib import Path
from typing import Any

from sentencepiece import sentencepiece_model_pb2 as proto
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors
from transformers import PreTrainedTokenizerFast

_SPACE = "▁"


def load_sentencepiece(path: Path, settings: dict[str, Any]) -> Any:
    """`settings` is the checkpoint's tokenizer_config.json."""
    model = proto.ModelProto.FromString(path.read_bytes())
    rules = model.normalizer_spec
    if (
        model.trainer_spec.model_type != proto.TrainerSpec.BPE
        or rules.precompiled_charsmap
        or (rules.remove_extra_whitespaces)
    ):
        raise ValueError(f"{path} is not a plain BPE model. Put a tokenizer.json beside it.")

    added = {int(id_): token["content"] for id_, token in settings.get("added_tokens_decoder", {}).items()}
    # InternLM2 renames spare pieces, such as [UNUSED_TOKEN_145] to <|im_end|>.
    vocabulary = {content: id_ for id_, content in ({i: p.piece for i, p in enumerate(model.pieces)} | added).items()}
    kinds = proto.ModelProto.SentencePiece
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == kinds.NORMAL}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=scores.__getitem__, reverse=True)
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    unknown = model.pieces[model.trainer_spec.unk_id].piece
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=model.trainer_spec.byte_fallback)
    )
    prefixed = int(rules.add_dummy_prefix)
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * prefixed, normalizers.Replace(" ", _SPACE)]
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=prefixed)]
    )
    whole = [p.piece for id_, p in enumerate(model.pieces) if p.type == kinds.USER_DEFINED and id_ not in added]
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for piece in whole])
    tokenizer.add_special_tokens([AddedToken(content, normalized=False) for content in added.values()])

    named = {
        name: settings[name] for name in ("bos_token", "eos_token", "pad_token", "unk_token") if settings.get(name)
    }
    if settings.get("add_bos_token", True) and (bos := named.get("bos_token")):
        tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, vocabulary[bos])])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named)
