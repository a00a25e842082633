"""Prints the benchmark's records as tables, the summary last. A dash stands for no result."""

from .stages import projections, sampling, serving, steps

NONE = "-"


class Results:
    """The records that have a result, by stage, case and peer."""

    def __init__(self, records):
        whole = (record for record in records if not {"error", "skipped"} & record.keys())
        self._records = {(each["stage"], each["case"], each.get("peer")): each for each in whole}
        self.ceilings = self.get("ceilings", "ceilings")

    def get(self, stage, case, peer=None):
        return self._records.get((stage, str(case), peer))

    def roofline_share(self, step):
        """The least time that the step's bytes or operations need, over its own."""
        if not self.ceilings:
            return NONE
        least = max(step[kind] / self.ceilings[kind] for kind in ("bytes", "operations"))
        return f"{least / step['seconds']:.0%}"

    def layer(self, load, peer=None):
        """Our seconds and the peer's for all projections of a layer, or None if one is missing."""
        cases = (projections.Projection(load, role) for role in projections.ROLES)
        found = [self.get("projections", case, peer) for case in cases]
        kinds = "seconds", "peer_seconds" if peer else "seconds"
        if not all(each and kinds[1] in each for each in found):
            return None
        return [sum(each[kind] / each["layers"] for each in found) for kind in kinds]


def disagreement(records):
    """A record of an error, if the engine and the server gave different tokens."""
    answers = [record["answers"] for record in records if "answers" in record]
    if len(answers) == 2 and answers[0] != answers[1]:
        return {"stage": "http", "case": "its tokens", "error": f"they differ: {answers}"}
    return None


def report(records):
    results = Results(records)
    if ceilings := results.ceilings:
        print(f"\n{ceilings['device']}: a copy moves {ceilings['bytes'] / 1e9:,.0f} GB/s, ", end="")
        print(f"and cuBLAS does {ceilings['operations'] / 1e12:,.0f} TFLOP/s.")
    header = "Step", "ms", "Tokens a second", "Of the roofline", "cuBLAS with SDPA, ms"
    _table(header, _step_rows(results))
    _table(("Sampling", "µs", "With torch's sort, µs"), _sampling_rows(results))
    peers = [f"{name}'s kernels, µs" for name in projections.PEERS]
    _table(("A layer's four projections", "µs", *peers), _projection_rows(results))
    _table(("Mistral 7B's shape", "Result"), _summary_rows(results))


def _table(header, rows):
    if rows := list(rows):
        lines = (f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
        print("", *lines, sep="\n")


def _step_rows(results):
    stages = {"steps": steps.DENSE, "packed": steps.PACKED, "experts": steps.EXPERTS}
    stages["recurrent"] = steps.RECURRENT
    for stage, cases in stages.items():
        for step in filter(None, (results.get(stage, case) for case in cases)):
            rate = f"{step['tokens'] / step['seconds']:,.0f}" if step["whole"] else NONE
            peer = f"{1e3 * step['peer_seconds']:.2f}" if "peer_seconds" in step else NONE
            share = results.roofline_share(step)
            yield step["case"], f"{1e3 * step['seconds']:.2f}", rate, share, peer


def _sampling_rows(results):
    for draw in filter(None, (results.get("sampling", case) for case in sampling.CASES)):
        yield draw["case"], *(f"{1e6 * draw[kind]:.0f}" for kind in ("seconds", "peer_seconds"))


def _projection_rows(results):
    for load in projections.LOADS:
        times = [results.layer(load, peer) for peer in (None, *projections.PEERS)]
        if times[0]:
            cells = (f"{1e6 * pair[1]:.1f}" if pair else NONE for pair in times)
            yield projections.describe(load), *cells


def _summary_rows(results):
    for title, case in (
        ("32 sequences on the base", steps.DECODING),
        ("32 distinct adapters on all layers", steps.ADAPTED_DECODING),
    ):
        step = results.get("steps", case)
        rate = step and f"{step['tokens'] / step['seconds']:,.0f} tokens a second"
        yield title, f"{rate}, {results.roofline_share(step)} of the roofline" if step else NONE
    for load in projections.TARGET_LOADS:
        pairs = {name: results.layer(load, name) for name in projections.PEERS}
        ratios = {name: pair[1] / pair[0] for name, pair in pairs.items() if pair}
        best = min(ratios, key=ratios.get, default=None)
        cell = f"{ratios[best]:.2f} times the speed of {best}'s" if best else NONE
        cell += ", the only peer that ran" * (len(ratios) == 1)
        yield f"Projections with LoRA at a batch of {load.tokens}, beside the faster peer", cell
    step, cell = results.get("steps", steps.PREFILL) or {}, NONE
    if "peer_seconds" in step:
        cell = f"{step['peer_seconds'] / step['seconds']:.0%} of its speed ({step['best']})"
    yield "Prefill of 2,048 tokens, beside cuBLAS with SDPA", cell
    engine, http = (results.get(stage, serving.CLIENTS) for stage in ("engine", "http"))
    for title, run in (("on the engine alone", engine), ("through HTTP", http)):
        cell = f"{run['tokens'] / run['seconds']:,.0f} output tokens a second" if run else NONE
        if run and engine and run is http:
            cell += f", {engine['seconds'] / http['seconds']:.0%} of the engine's"
        yield f"{serving.CLIENTS}, {title}", cell
