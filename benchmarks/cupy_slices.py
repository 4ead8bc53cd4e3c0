"""What the `cupy` group adds to a plain slice, which it does not check. Slicing needs no GPU.

python benchmarks/cupy_slices.py
"""

import argparse
import time
import timeit

import cupy

import gpuguard

STATEMENTS = ("x[1:]", "x[2]", "x[1:, ..., None, 3]")
CALLS = 10_000


def microseconds(statement: str, array: cupy.ndarray) -> float:
    return timeit.timeit(statement, timer=time.process_time, number=CALLS, globals={"x": array}) / CALLS * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    # A slice reads no memory, so any address serves.
    memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(4096, 8 * 64, None, 0), 0)
    array = cupy.ndarray((8, 8), "int64", memory)

    print(f"CuPy {cupy.__version__}, the best of {rounds} rounds, in microseconds\n")
    print("| slice | stock | with the `cupy` group | added |\n|---|---|---|---|")
    for statement in STATEMENTS:
        stock, guarded = [], []
        for _ in range(rounds):
            stock.append(microseconds(statement, array))
            with gpuguard.guard(checks=["cupy"], caches=False):
                guarded.append(microseconds(statement, array))
        print(f"| `{statement}` | {min(stock):.2f} | {min(guarded):.2f} | {min(guarded) - min(stock):.2f} |")


if __name__ == "__main__":
    main()
