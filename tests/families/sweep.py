"""Train a shrunken model of every family in transformers with default options, against the stock Trainer.

Run it from `tests`, as `python -m families.sweep [FAMILY ...]`. It fails if a family differs or does not train.
One rank builds and trains its model under another hash seed, as in a real launch.
"""

import argparse
import functools
import multiprocessing
import signal
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import transformers

import conftest  # noqa: F401 - it sets the process up for forking ranks
from families.building import FAMILIES, build
from families.comparing import Comparison, compare
from families.inputs import MEDIA
from families.second_rank import LAYER_TYPES, train_anew
from hash_seeds import call_in, other_interpreter
from launching import launch

SECONDS, SECONDS_TO_BUILD = 120, 40


def judge(family, builds_only, address):
    """Return what the family's inputs are, and its comparison."""

    def on_rank_one(folder, dtype):
        return call_in(address, functools.partial(train_anew, family, folder, dtype))

    def work(folder):
        signal.signal(signal.SIGALRM, lambda *_: sys.exit("no guess has worked in time"))
        signal.alarm(SECONDS_TO_BUILD)
        try:
            module, batches = build(family)
        except (Exception, SystemExit) as error:
            return "", Comparison("not built", detail=f"{type(error).__name__}: {error}")
        signal.alarm(0)
        media = MEDIA.intersection(batches[0])
        kinds = ["audio" if name.startswith("input") else "vision" for name in media]
        kind = "+".join(kinds + ["text"] * ("input_ids" in batches[0]))
        (folder / "progress").touch()
        return kind, Comparison("built") if builds_only else compare(module, batches, SECONDS, on_rank_one)

    try:
        return launch(1, work, 2 * SECONDS)[0]
    except AssertionError as error:
        return "", Comparison("FAILS", detail=str(error))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=FAMILIES, metavar="FAMILY")
    parser.add_argument("--build-only", action="store_true", help="only see which families can be shrunk and fed")
    parser.add_argument("--verbose", action="store_true", help="print whole errors")
    arguments = parser.parse_args()
    if unknown := set(arguments.families) - set(FAMILIES):
        parser.error(f"transformers {transformers.__version__} has no {', '.join(sorted(unknown))}")
    counts = Counter()
    with (
        other_interpreter(LAYER_TYPES, ["families.second_rank"]) as address,
        ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool,
    ):
        each = functools.partial(judge, builds_only=arguments.build_only, address=address)
        results = pool.map(each, arguments.families)
        for family, (kind, (verdict, rung, detail)) in zip(arguments.families, results, strict=True):
            counts[verdict, kind, "lockstep" if rung == 4 else "overlapped" if rung else ""] += 1
            detail = detail if arguments.verbose else " ".join(detail.split())[-200:]
            print(f"{family:32}{kind:12}{verdict:10}{f'rung {rung}' if rung else '':8}{detail}", flush=True)
    print(f"\ntransformers {transformers.__version__}, {len(arguments.families)} families")
    for labels, count in sorted(counts.items()):
        print(f"{count:5}  {', '.join(filter(None, labels))}")
    sys.exit(any(verdict.isupper() for verdict, _, _ in counts))


if __name__ == "__main__":
    main()
