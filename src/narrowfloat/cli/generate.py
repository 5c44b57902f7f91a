"""`narrowfloat generate`."""

import sys
import unicodedata
from typing import Annotated

import typer

from narrowfloat.checkpoints.sources import hub
from narrowfloat.cli import display, models, options

_UNESCAPED = "\n\t\u200c\u200d"  # the last two join letters and emoji


@hub.one_commit()
def generate(
    source: options.Source,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="A message, or a text to continue.")],
    max_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The most to generate.")] = 256,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token; more samples.")] = 0.0,
    top_p: Annotated[float, typer.Option(help="Sample among the likeliest tokens that add up to this.")] = 1.0,
    top_k: Annotated[int, typer.Option(help="Sample among this many of the likeliest tokens; 0 for all.")] = 0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    chat: Annotated[bool, typer.Option(help="Use the chat template, if there is one.")] = True,
    decoder: Annotated[str | None, typer.Option(help="fused, graph or eager; by default the first that can.")] = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Say which decoder the model gets, and why.")] = False,
    scheme: Annotated[str | None, typer.Option(help="Quantize a plain checkpoint while loading it.")] = None,
    device: options.Device = "cpu",
    dtype: models.Dtype = None,
    dialect: options.SourceDialect = None,
) -> None:
    """Stream text from a model whose weights stay packed."""
    nft = models.import_torch_api("generate")
    tokenizer = models.tokenizer_of(source, dialect)
    model = nft.from_pretrained(source, scheme=scheme, device=device, dtype=dtype, dialect=dialect)
    settings = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "seed": seed, "decoder": decoder}
    if verbose:
        print(f"default decoder: {display.printable(nft.which_decoder(model))}", file=sys.stderr)
    nft.generate_text(model, tokenizer, prompt, max_tokens=max_tokens, chat=chat, on_text=_write, **settings)
    print()


def _write(text: str) -> None:
    """Prints generated text with control codes escaped, because a model's output is untrusted."""
    for char in text:
        is_harmless = char in _UNESCAPED or unicodedata.category(char) == "Zs"
        shown = char.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)
        sys.stdout.write(shown if is_harmless else display.printable(char))
    sys.stdout.flush()
