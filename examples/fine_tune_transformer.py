"""Fine-tune a pretrained text encoder from Hugging Face with td.from_torch. It needs `pip install transformers`.

The task is to tell what a sentence is about. The test's nouns never occur in training, so only what the encoder already
knows can place them.
"""

import argparse
import random

import torch
from torch import Tensor, nn

import torchdag as td

BATCH = 16
NOUNS = {  # the first half of each is for training
    "animal": "dog horse tiger sparrow whale goat frog monkey cat wolf zebra eagle dolphin donkey lizard squirrel",
    "food": "bread soup cheese pizza salad cake rice sausage pasta stew yogurt sandwich pie cookie omelette burger",
    "vehicle": "car train boat bicycle truck plane tractor van bus tram ferry scooter taxi helicopter jeep yacht",
    "clothing": "shirt coat hat dress sock scarf boot vest jacket sweater cap skirt glove blouse sandal robe",
}
SENTENCES = (
    "Look at that {}.",
    "I saw the {} yesterday.",
    "Where did my {} go?",
    "She told us a long story about her {}.",
    "Nobody in the village had noticed the {} before.",
)


class Classifier(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(encoder.config.hidden_size, len(NOUNS))

    def forward(self, tokens: Tensor, mask: Tensor, label: Tensor) -> dict[str, Tensor]:
        states = self.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
        scores = self.head((states * mask.unsqueeze(2)).sum(1) / mask.sum(1, keepdim=True))
        return {"loss": nn.functional.cross_entropy(scores, label), "scores": scores}


def labelled_sentences(part: slice) -> list[tuple[str, int]]:
    return [
        (sentence.format(noun), label)
        for label, nouns in enumerate(NOUNS.values())
        for noun in nouns.split()[part]
        for sentence in SENTENCES
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--iterations", type=int, default=40)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    try:
        from transformers import AutoModel, AutoTokenizer
    except ImportError:
        raise SystemExit("This example needs transformers: pip install transformers") from None
    torch.manual_seed(0)
    tokenizer, sample = AutoTokenizer.from_pretrained(args.model), random.Random(0).sample

    def encode(examples: list[tuple[str, int]]) -> list[Tensor]:
        """A batch is as wide as its longest sentence, so shapes vary."""
        texts, labels = zip(*examples, strict=True)
        encoded = tokenizer(list(texts), padding=True, return_tensors="pt")
        return [it.to(args.device) for it in (encoded["input_ids"], encoded["attention_mask"], torch.tensor(labels))]

    training, test = labelled_sentences(slice(8)), encode(labelled_sentences(slice(8, None)))
    model = Classifier(AutoModel.from_pretrained(args.model)).to(args.device)
    model.encoder.embeddings.requires_grad_(False)  # frozen in torch is frozen in the scope

    @torch.no_grad()
    def accuracy() -> float:
        return (model.eval()(*test)["scores"].argmax(1) == test[2]).float().mean().item()

    print(f"accuracy on unseen nouns, before: {accuracy():.3f}")
    net, scope = td.from_torch(model.train(), *encode(sample(training, BATCH)))
    solver = td.Solver(net, scope, td.AdamW(lr=1e-4), clip_gradients=1)
    solver.solve((encode(sample(training, BATCH)) for _ in range(args.iterations)), max_iter=args.iterations)
    model.load_state_dict(net.state_dict(scope))
    print(f"accuracy on unseen nouns, after: {accuracy():.3f}")


if __name__ == "__main__":
    main()
