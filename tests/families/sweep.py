"""Train a shrunken model of every family in transformers with default options, against the stock Trainer.

Run it from `tests`, as `python -m families.sweep [FAMILY ...]`. It fails if a family differs or does not train.
"""

import argparse
import functools
import logging
import multiprocessing
import signal
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import huggingface_hub
import transformers

import conftest  # noqa: F401 - it sets the process up for forking ranks
from families.building import FAMILIES, build
from families.comparing import Comparison, compare
from families.inputs import MEDIA
from launching import launch

SECONDS, SECONDS_TO_BUILD = 120, 40


def judge(family, builds_only):
    """Return what the family's inputs are, and its comparison."""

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
        return kind, Comparison("built") if builds_only else compare(module, batches, SECONDS)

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
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # a few default configurations name a backbone there
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    assert transformers.LlamaModel  # this imports what all families share, once
    counts = Counter()
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        results = pool.map(functools.partial(judge, builds_only=arguments.build_only), arguments.families)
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
