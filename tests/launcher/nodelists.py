from hypothesis import strategies as st


@st.composite
def node_lists(draw):
    """A list in Slurm's notation, and the names that it was made from."""
    entries, names = [], []
    for prefix in draw(st.lists(st.sampled_from(["n", "gpu-", "rack1_b", "a100.x"]), min_size=1, max_size=3)):
        spans = draw(st.lists(st.tuples(st.integers(0, 120), st.integers(0, 12), st.integers(1, 4)), max_size=3))
        runs = [[str(n).zfill(width) for n in range(first, first + more + 1)] for first, more, width in spans]
        inside = ",".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
        entries.append(f"{prefix}[{inside}]" if runs else prefix)
        names += [prefix + number for run in runs for number in run] or [prefix]
    return ",".join(entries), names
