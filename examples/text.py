"""Tag names in sentences with a pretrained Hugging Face model, and show which tags are doubtful.

    python examples/text.py [FILE]

The file has a sentence on each line. The model's own dropout is sampled, that inside its attention too.
"""

import argparse
from pathlib import Path

from torch.utils.data import DataLoader
from transformers import AutoModelForTokenClassification, AutoTokenizer, DataCollatorWithPadding

import structdrop_fast as sd

SENTENCES = [
    "The Danube flows through Vienna and Budapest.",
    "Jordan beat Chad.",
    "She left Amazon to study the Amazon.",
    "They flew from Paris to a meeting of the United Nations in New York.",
    "Orange lost to Apple in Turkey.",
]


def main(argv: list[str] | None = None) -> sd.Prediction:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--model", default="dslim/bert-base-NER", help="a tagger on the Hub, or a folder")
    parser.add_argument("--samples", type=int, default=30)
    args = parser.parse_args(argv)

    sentences = args.file.read_text(encoding="utf-8-sig").splitlines() if args.file else SENTENCES
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="right")
    model = AutoModelForTokenClassification.from_pretrained(args.model)
    encodings = [tokenizer(sentence, truncation=True) for sentence in sentences]
    loader = DataLoader(encodings, batch_size=4, collate_fn=DataCollatorWithPadding(tokenizer))

    tags = sd.MonteCarlo(model, args.samples, seed=0).predict(loader).logits  # (sentences, longest, classes)

    print(f"{'token':<16}{'tag':<8}{'probability':>12}{'mutual information':>20}")
    for row, encoding in enumerate(encodings):
        for place, token in enumerate(encoding.tokens()):
            probability, best = tags.mean[row, place].max(0)
            tag, information = model.config.id2label[int(best)], tags.mutual_information[row, place]
            if (tag != "O" or probability < 0.9) and token not in (tokenizer.cls_token, tokenizer.sep_token):
                print(f"{token:<16}{tag:<8}{probability:12.2f}{information:20.3f}{'  ?' if probability < 0.9 else ''}")
    return tags


if __name__ == "__main__":
    main()
