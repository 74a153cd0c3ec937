"""Trains on the same gold pairs with our trainer and with sentence-transformers', and scores both.

Both models search the gold passages of the training and the evaluation questions.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import workloads

import criticr_jax
from criticr_jax.data.corpus import read_corpus
from criticr_jax.data.question_files import read_questions
from criticr_jax.data.settings import CorpusFiles
from criticr_jax.evaluation.tables import with_interval
from criticr_jax.training.settings import TrainingSettings

SETTINGS = TrainingSettings(epochs=1, validation_fraction=0)


def train_ours(options: argparse.Namespace, pairs: Path, out: Path) -> None:
    model, run = {"model": options.model, "max_length": options.max_length}, out.with_name("run")
    criticr_jax.train(**model, **dict(SETTINGS), pairs=pairs, out=run)
    criticr_jax.export(checkpoint=run, out=out)


def train_peer(options: argparse.Namespace, pairs: Path, out: Path) -> None:
    import datasets
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model = st.SentenceTransformer(options.model)
    model.max_seq_length = options.max_length
    arguments = st.SentenceTransformerTrainingArguments(
        output_dir=str(out.with_name("peer-run")),
        num_train_epochs=SETTINGS.epochs,
        per_device_train_batch_size=SETTINGS.batch_size,
        learning_rate=SETTINGS.learning_rate,
        weight_decay=SETTINGS.weight_decay,
        warmup_steps=SETTINGS.warmup_fraction,
        # Its way to keep a query's other positive from counting against it.
        batch_sampler="no_duplicates",
        save_strategy="no",
        report_to="none",
    )
    rows = datasets.Dataset.from_list(list(map(json.loads, pairs.read_text().splitlines())))
    loss = MultipleNegativesRankingLoss(model, scale=1 / SETTINGS.temperature)
    st.SentenceTransformerTrainer(model, arguments, rows, loss=loss).train()
    model.save(str(out), create_model_card=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, required=True)
    parser.add_argument("--questions", type=Path, nargs="+", required=True)
    parser.add_argument("--eval-questions", type=Path, nargs="+", required=True)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--max-length", type=int, default=256)
    parser.add_argument("--pairs", type=int, help="Use only so many.")
    options = parser.parse_args()
    texts = {p.id: p.contents for p in read_corpus(CorpusFiles(corpus=options.corpus))}
    gold = [(q.question, p) for q in read_questions(options.questions) for p in q.gold_passage_ids]
    gold = [gold[row] for row in np.random.default_rng(0).permutation(len(gold))[: options.pairs]]
    searched = {p for q in read_questions(options.eval_questions) for p in q.gold_passage_ids}
    searched = sorted(searched.union(passage for _, passage in gold))
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        pairs, corpus = work / "pairs.jsonl", work / "corpus.jsonl"
        workloads.write_lines(pairs, [{"anchor": q, "positive": texts[p]} for q, p in gold])
        workloads.write_lines(corpus, [{"id": p, "contents": texts[p]} for p in searched])
        train_ours(options, pairs, work / "ours")
        train_peer(options, pairs, work / "peer")
        common = {"corpus": corpus, "max_length": options.max_length}
        for name in ("base", "ours", "peer"):
            model = options.model if name == "base" else str(work / name)
            criticr_jax.index(model=model, **common, out=work / f"{name}-index")
        print(f"{len(gold)} pairs, {len(searched)} passages.")
        for name, baseline in (("ours", "base"), ("peer", "base"), ("ours", "peer")):
            indexes = {"index": work / f"{name}-index", "baseline": work / f"{baseline}-index"}
            found = criticr_jax.eval(**indexes, questions=options.eval_questions, depths=10)
            gain = with_interval(found["gain"]["ndcg@10"], "+.4f")
            print(f"{name}: nDCG@10 {found['ndcg']['10']:.4f}, {gain} over {baseline}")


if __name__ == "__main__":
    main()
