"""The README's summary of the ops at the papers' shapes and of the full steps."""

from statistics import geometric_mean

from benchmarks.case import VGKERN
from benchmarks.published.providers import VGKERN_BACKEND
from benchmarks.tables.markdown import format_speedup, format_table
from benchmarks.tables.ops import collect_speedups
from benchmarks.tables.results import load_machine_results
from benchmarks.tables.steps import compute_published_speedup, is_eager_file, load_published_rows

# Row titles by (suite, mode). A published model's key is (model, provider).
ROW_TITLES = {
    ("attention", "forward + backward, dropout 0.1"): "`attention`, training with dropout",
    ("attention", "forward + backward"): "`attention`, training without dropout",
    ("attention", "forward"): "`attention`, inference",
    ("local_attention", "forward + backward"): "Local attention, training",
    ("co_attention", "forward + backward, dropout 0.1"): "`co_attention`, training with dropout",
    ("multihead", "training, dropout 0.1"): "Swapped `nn.MultiheadAttention`, training",
    ("set_loss", "set_loss, forward + backward"): "Matching and its losses, training",
    ("Moment-DETR", VGKERN): "Moment-DETR's training step after `swap`, over the published code",
    ("Moment-DETR", VGKERN_BACKEND): 'Moment-DETR\'s training step with `backend="vgkern"`, over the published code',
    ("models-eager", "vigt training"): "ViGT's training step, uncompiled",
    ("models-eager", "prvg training"): "PRVG's training step, uncompiled",
    ("models", "vigt training"): "ViGT's training step",
    ("models", "prvg training"): "PRVG's training step",
}
HOST_MODES = ["attention, forward + backward", "nn.MultiheadAttention, forward + backward"]


def render_headline(device_type: str) -> str:
    results_files = [
        results_file
        for results_file in load_machine_results("papers", device_type)
        if results_file["dtype"] != "float16"
    ]
    for results_file in load_machine_results("models", device_type):
        suite = "models-eager" if is_eager_file(results_file) else "models"
        results_files.append(results_file | {"rows": [row | {"suite": suite} for row in results_file["rows"]]})
    columns = collect_speedups(results_files)
    for (machine, model), row in load_published_rows(device_type).items():
        for provider in row["seconds"]:
            columns.setdefault(machine, {})[model, provider] = [compute_published_speedup(row, provider)]
    rows = [
        [title, *(format_speedup(geometric_mean(column[key])) if key in column else "" for column in columns.values())]
        for key, title in ROW_TITLES.items()
        if any(key in column for column in columns.values())
    ]
    return format_table(["Speedup over the fastest baseline", *columns], rows)
