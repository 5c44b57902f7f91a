"""A tokenizer of letters, and what stock transformers generates and scores."""

import math

import tiny_models
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

import narrowfloat.torch as nft

LETTERS = [chr(code) for code in (*range(32, 127), *range(0x410, 0x44E))]
TEXT = "The quick brown fox jumps over the lazy dog. " * 3
TEMPLATE = "<s>[{{ messages[0].content }}]{% if add_generation_prompt %}={% endif %}"


def make_tokenizer(letters=LETTERS, adds_start=True, **options):
    """One token for each letter, after the three special ones."""
    inner = Tokenizer(models.BPE({text: i for i, text in enumerate(["<pad>", "<s>", "</s>", *letters])}, []))
    inner.decoder = decoders.Fuse()
    if adds_start:
        inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=inner, **special, **options)


def numbers_tokenizer(size=tiny_models.VOCABULARY):
    """Each token is its own number, as a word."""
    inner = Tokenizer(models.WordLevel({str(token): token for token in range(size)}, "0"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=inner)


NUMBERS = numbers_tokenizer()


def generate_tokens(model, tokens, count, **options):
    text = nft.generate_text(model, NUMBERS, " ".join(map(str, tokens)), max_tokens=count, **options)
    return list(map(int, text.split()))


def varied_model(model_type, dtype, **changes):
    """A tiny model with no end token, in which every gain and bias matters and attention is far from uniform."""
    model = tiny_models.build(model_type, dtype, **{"initializer_range": 0.1, "eos_token_id": None} | changes)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


@torch.no_grad()
def assert_greedy(model, prompt, tokens, tolerance):
    """Each token must be the likeliest by one pass without a cache, within this share of the logits' deviation."""
    text = torch.tensor([[*prompt, *tokens[:-1]]], device=model.device)
    logits = model(text, use_cache=False).logits[0, len(prompt) - 1 :].float()
    shortfall = (logits.amax(-1) - logits[range(len(tokens)), tokens]) / logits.std(-1)
    assert shortfall.max() <= tolerance, shortfall


def ids(text):
    return [3 + LETTERS.index(letter) for letter in text]


def continuation(model, tokens, count, **options):
    found = model.generate(torch.tensor([tokens]), max_new_tokens=count, **options)[0, len(tokens) :]
    return "".join(LETTERS[token - 3] for token in found if token > 2)


@torch.no_grad()
def directly(a, b, windows):
    """From transformers' own loss and torch's distributions."""
    sums, parts = torch.zeros(4, dtype=torch.float64), []
    for tokens in windows:
        x = torch.tensor([tokens])
        outputs = [model(x, labels=x) for model in (a, b)]
        p, q = (torch.distributions.Categorical(logits=each.logits[0, :-1].double()) for each in outputs)
        losses = [each.loss * (len(tokens) - 1) for each in outputs]
        sums += torch.stack([*losses, torch.distributions.kl_divergence(p, q).sum(), (p.mode == q.mode).sum()])
        parts.append(torch.distributions.kl_divergence(p, q).detach())
    count = sum(len(tokens) - 1 for tokens in windows)
    loss_a, loss_b, kl, same = (sums / count).tolist()
    figures = {"perplexity_a": math.exp(loss_a), "perplexity_b": math.exp(loss_b), "kl": kl, "top1_agreement": same}
    parts = parts if len(parts) > 1 else parts[0].tensor_split(8)
    deviations = torch.stack(
        [part.sum() - kl * len(part) for part in parts]
    )  # the ratio estimator's, by the delta method
    error = deviations.std().item() * math.sqrt(len(parts)) / count
    return figures | {"tokens": count, "window": len(windows[0]), "kl_standard_error": error}
