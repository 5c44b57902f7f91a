"""Fine-tunes SmolLM2 with LoRA while its weights stay in NVFP4, then saves, reloads and merges the adapter.

    python examples/finetune_lora.py

It teaches the model to write dates in a house style, from examples that it makes up, and tests it on others. Then it
measures what merging costs on unrelated prose and code.
"""

import argparse
import calendar
import inspect
import random
import textwrap
from pydoc_data.topics import topics

import torch

import narrowfloat.torch as nft

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a plain checkpoint")
parser.add_argument("--scheme", default="nvfp4")
parser.add_argument("--device", default="cpu")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--out", default="adapter", help="the folder for the adapter")
parser.add_argument("--tokens", type=int, default=2048, help="how much of each unrelated text is compared")
arguments = parser.parse_args()

torch.manual_seed(0)
tokenizer = nft.load_tokenizer(arguments.model)
dates = [(year, month, day) for year in range(1950, 2030) for month in range(1, 13) for day in range(1, 29)]
random.Random(0).shuffle(dates)
examples = [
    (f"Stamp {d} {calendar.month_name[m]} {y}:", f" <{y}|{calendar.month_abbr[m]}|{d:02}>") for y, m, d in dates
]
held_out, training = examples[:32], examples[32:]
# Both come with Python: a part of its language reference, and a module.
unrelated = {"prose": topics["execmodel"], "code": inspect.getsource(textwrap)}


def load(scheme=arguments.scheme):
    # Few CPUs are quick in bfloat16.
    dtype = torch.float32 if arguments.device == "cpu" else None
    return nft.from_pretrained(arguments.model, scheme=scheme, device=arguments.device, dtype=dtype)


def batch(pairs):
    """Only the answers have labels."""
    rows = [
        (tokenizer.encode(q), tokenizer.encode(a + tokenizer.eos_token, add_special_tokens=False)) for q, a in pairs
    ]
    width = max(len(q + a) for q, a in rows)
    tokens = [q + a + [tokenizer.eos_token_id] * (width - len(q + a)) for q, a in rows]
    labels = [[-100] * len(q) + a + [-100] * (width - len(q + a)) for q, a in rows]
    return {name: torch.tensor(x, device=arguments.device) for name, x in (("input_ids", tokens), ("labels", labels))}


@torch.no_grad()
def report(title, model):
    inputs = batch(held_out)
    output, labels = model.eval()(**inputs), inputs["labels"][:, 1:]
    right = ((output.logits[:, :-1].argmax(-1) == labels) | (labels == -100)).all(-1).sum()
    answer = nft.generate_text(model, tokenizer, held_out[0][0], max_tokens=16, chat=False)
    print(f"{title}: loss {output.loss:.3f}, {right} of {len(held_out)} right; {held_out[0][0]!r} -> {answer!r}")


def report_kl(title, a, b):
    for kind, text in unrelated.items():
        kl = nft.compare_models(a.eval(), b.eval(), tokenizer, text, max_tokens=arguments.tokens).kl
        print(f"  KL on {kind} from {title}: {kl:.3f} nats", flush=True)


model = load()
report("before", model)
report_kl("the unquantized model", load(scheme=None), model)

model = nft.add_lora(model, r=8, lora_alpha=16).train()
print(f"training {model.get_nb_trainable_parameters()[0]:,} parameters")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, arguments.steps)
for step in range(1, arguments.steps + 1):
    loss = model(**batch(training[4 * step % len(training) :][:4])).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}", flush=True)
model.save_pretrained(arguments.out)
report("with the adapter", model)

for title, rounding in (("merged", None), ("merged to nearest", "nearest_even")):
    merged = nft.merge_lora(nft.add_lora(load(), arguments.out), rounding=rounding)
    report(title, merged)
    report_kl("the model with its adapter", model, merged)
