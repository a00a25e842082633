"""`python deploy/grafana/generate.py` rewrites the dashboards beside it."""

from itertools import count
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.common import BigValueColorMode, DataSourceRef
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

FOLDER = Path(__file__).with_name("dashboards")
SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")


def rate(series, by=""):
    """The PromQL for a counter's rate, summed over all labels but `by`."""
    grouping = f" by ({by}) " if by else ""
    return f"sum{grouping}(rate(lorafleet_{series}[$__rate_interval]))"


def query(expression, letter="A"):
    return prometheus.Dataquery().datasource(SOURCE).expr(expression).ref_id(letter)


def number(title, expression, unit="short"):
    """A panel with one number."""
    panel = stat.Panel().title(title).datasource(SOURCE).unit(unit).span(4).height(4)
    return panel.color_mode(BigValueColorMode.NONE).with_target(query(expression).instant())


def graph(title, description, unit, lines):
    """A panel with a graph over time. `lines` has an expression for each legend."""
    panel = timeseries.Panel().title(title).description(description).datasource(SOURCE)
    panel.unit(unit).min(0).fill_opacity(8).span(8).height(8)
    panel.legend(common.VizLegendOptions().show_legend(True))
    for letter, (legend, expression) in zip("ABCD", lines.items(), strict=False):
        panel.with_target(query(expression, letter).legend_format(legend).range())
    return panel


def quantiles(title, description, series, unit="s"):
    """A graph of a histogram's median, p95 and p99."""
    buckets = rate(f"{series}_bucket", "le")
    lines = {f"p{p}": f"histogram_quantile({p / 100}, {buckets})" for p in (50, 95, 99)}
    return graph(title, description, unit, lines)


def top(title, description, unit, series):
    """A graph of the ten adapters with the highest rate."""
    return graph(title, description, unit, {"{{adapter}}": f"topk(10, {rate(series, 'adapter')})"})


def listing(title, description, expression, hidden):
    """A panel with a table, without the `hidden` columns."""
    tidy = models.DataTransformerConfig("organize", options={"excludeByName": hidden})
    panel = table.Panel().title(title).description(description).datasource(SOURCE).span(8).height(8)
    rows = query(expression).instant().format(PromQueryFormat.TABLE)
    return panel.filterable(True).with_transformation(tidy).with_target(rows)


def fleet():
    """The panels of the fleet's dashboard, by row."""
    requests, prompt = rate("requests_total"), rate("prompt_tokens_total")
    failed = rate('requests_total{outcome="server_error"}')
    durations = rate("task_duration_seconds_bucket", "task, le")
    return {
        "Now": [
            number("Replicas", "sum(lorafleet_replicas)"),
            number("Requests since the start", "sum(lorafleet_requests_total)"),
            number("Prompt tokens since the start", "sum(lorafleet_prompt_tokens_total)"),
            number("Generated tokens since the start", "sum(lorafleet_generated_tokens_total)"),
            number("Server errors", f"{failed} / clamp_min({requests}, 1e-9)", "percentunit"),
            number("Redis answers", "min(lorafleet_registry_up)", "bool_yes_no"),
        ],
        "Traffic": [
            graph(
                "Requests",
                "Counted when they end.",
                "reqps",
                {"{{outcome}}": rate("requests_total", "outcome")},
            ),
            graph(
                "Tokens a second",
                "Counted when their request ends.",
                "short",
                {"prompt": prompt, "generated": rate("generated_tokens_total")},
            ),
            graph(
                "Prefix cache hits",
                "The share of prompt tokens that were not computed again.",
                "percentunit",
                {"cached": f"{rate('cached_tokens_total')} / {prompt}"},
            ),
        ],
        "Latency": [
            quantiles(
                "Time to first token", "Of requests that generate.", "time_to_first_token_seconds"
            ),
            quantiles("Time between tokens", "In the engine.", "time_between_tokens_seconds"),
            quantiles("Time in the queue", "For a slot, pages or a load.", "queue_time_seconds"),
        ],
        "Tasks": [
            graph(
                "Requests by task",
                "By the task of the model that they name.",
                "reqps",
                {"{{task}}": rate("task_requests_total", "task")},
            ),
            graph(
                "Prompt tokens a second by task",
                "Counted when their request ends.",
                "short",
                {"{{task}}": rate("task_prompt_tokens_total", "task")},
            ),
            graph(
                "Request duration by task",
                "The 95th percentile. A task without requests has no line.",
                "s",
                {"{{task}}": f"histogram_quantile(0.95, {durations}) >= 0"},
            ),
        ],
        "Saturation": [
            graph(
                "Sequences",
                "Waiting ones mean too few slots, pages or replicas.",
                "short",
                {
                    "running": "sum(lorafleet_requests_running)",
                    "waiting": "sum(lorafleet_requests_waiting)",
                },
            ),
            graph(
                "Batch size",
                "The mean number of sequences in a step.",
                "short",
                {"mean": f"{rate('batch_size_sum')} / {rate('batch_size_count')}"},
            ),
            graph(
                "KV cache in use",
                "At 100%, sequences are preempted.",
                "percentunit",
                {"{{replica}}": "lorafleet_kv_cache_usage_ratio"},
            ),
        ],
        "Errors": [
            graph(
                "Requests that did not succeed",
                "Overload is a client error, with status 429.",
                "reqps",
                {"{{outcome}}": rate('requests_total{outcome!="ok"}', "outcome")},
            ),
            graph(
                "Work done again",
                "Requests that moved to another replica, and sequences that lost their pages.",
                "ops",
                {"retries": rate("request_moves_total"), "preemptions": rate("preemptions_total")},
            ),
            graph(
                "Registry and store errors",
                "Calls to Redis, and loads of adapters, that failed.",
                "ops",
                {
                    "registry": rate("registry_errors_total"),
                    "loads": rate("adapter_load_failures_total"),
                },
            ),
        ],
    }


def adapters():
    """The panels of the adapters' dashboard, by row."""
    lookups = f"clamp_min({rate('adapter_lookups_total')}, 1e-9)"
    hits = rate('adapter_lookups_total{tier!="store"}')
    others = "Beyond the busiest adapters, all count as (other). (hidden) needs a scrape key."
    return {
        "Now": [
            number("Registered", "sum(lorafleet_adapters)"),
            number("In slots", "sum(lorafleet_slots_used)"),
            number("Slots", "sum(lorafleet_slots)"),
            number("In host caches", 'sum(lorafleet_adapters_held{tier="host"})'),
            number("Hit rate", f"{hits} / {lookups}", "percentunit"),
            number("Loads since the start", "sum(lorafleet_adapter_load_seconds_count)"),
        ],
        "Who is hot": [
            top("Requests", others, "reqps", "adapter_requests_total"),
            top("Generated tokens a second", others, "short", "adapter_generated_tokens_total"),
            listing(
                "Requests since the start",
                f"{others} One that loses its place takes its count with it.",
                "sort_desc(sum by (adapter) (lorafleet_adapter_requests_total))",
                {"Time": True},
            ),
        ],
        "Where they sit": [
            listing(
                "Places",
                "Every adapter in a slot, and the busiest in host caches.",
                "max by (adapter, replica, tier) (lorafleet_adapter_resident)",
                {"Time": True, "Value": True},
            ),
            graph(
                "Adapters held",
                "The host cache also holds those that are in slots.",
                "short",
                {"{{replica}} {{tier}}": "lorafleet_adapters_held"},
            ),
            graph(
                "Memory",
                "Of all replicas together.",
                "bytes",
                {
                    "{{tier}}": "sum by (tier) (lorafleet_adapter_memory_bytes)",
                    "{{tier}} limit": "sum by (tier) (lorafleet_adapter_memory_limit_bytes)",
                },
            ),
        ],
        "Who thrashes": [
            top("Loads", "From the store.", "ops", "adapter_loads_total"),
            top(
                "Evictions from a slot",
                "Raise --max-loras, or pin the adapter.",
                "ops",
                'adapter_evictions_total{tier="device"}',
            ),
            top(
                "Evictions from the host cache",
                "Raise --adapter-cache-gib, or add replicas.",
                "ops",
                'adapter_evictions_total{tier="host"}',
            ),
            graph(
                "Where requests found their adapter",
                "One that finds it only in the store waits for a load.",
                "reqps",
                {"{{tier}}": rate("adapter_lookups_total", "tier")},
            ).span(12),
            quantiles("Load time", "Store to host cache.", "adapter_load_seconds").span(12),
        ],
    }


def board(name, rows):
    """One dashboard, as JSON."""
    made = dashboard.Dashboard(f"lorafleet: {name}").uid(f"lorafleet-{name}").tags(["lorafleet"])
    made.time("now-1h", "now").refresh("30s").tooltip(models.DashboardCursorSync.CROSSHAIR)
    made.with_variable(
        dashboard.DatasourceVariable("datasource").label("Source").type("prometheus")
    )
    links = dashboard.DashboardLink("lorafleet").type(models.DashboardLinkType.DASHBOARDS)
    made.link(links.tags(["lorafleet"]).keep_time(True))
    ids = count(1)
    for title, panels in rows.items():
        made.with_row(dashboard.Row(title).id(next(ids)))
        for panel in panels:
            made.with_panel(panel.id(next(ids)))
    return JSONEncoder(sort_keys=True, indent=2).encode(made.build()) + "\n"


def dashboards():
    """The text of each dashboard, by its path."""
    boards = {"fleet": fleet(), "adapters": adapters()}
    return {FOLDER / f"{name}.json": board(name, rows) for name, rows in boards.items()}


if __name__ == "__main__":
    for path, text in dashboards().items():
        path.write_text(text)
