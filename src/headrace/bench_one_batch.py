"""`python -m headrace.bench_one_batch`: time the model on one fixed batch, with no scheduler, or check its logits."""

from headrace.cli import main, one_batch_app

if __name__ == "__main__":
    main(one_batch_app)
