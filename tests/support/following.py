"""Apply the edits of a JSON report's advice. As a program, run a case and write down its gradients."""

import contextlib
import gc
import os
import runpy
import sys

import torch


def with_edits(text, findings):
    edits = {
        (*e["start"], *e["end"], e["replacement"]) for f in findings if f["fix"] for e in f["fix"]["edits"]
    }
    lines = text.splitlines(keepends=True)
    for first, start, last, end, replacement in sorted(edits, reverse=True):
        lines[first - 1] = lines[first - 1][:start] + replacement + lines[last - 1][end:]
        lines[first:last] = [""] * (last - first)
    return "".join(lines)


def _leaves(roots):
    seen, waiting = {}, [root.grad_fn for root in roots]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen[node] = None
            waiting += [following for following, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


def main(output, saves, *argv):
    passes, engine = [], torch.autograd._engine_run_backward

    def watched(roots, *args, **options):
        leaves = _leaves(roots)
        result = engine(roots, *args, **options)
        if torch._C._current_graph_task_id() == -1:
            # FSDP has moved its gradients to parameters that are no leaves of the graph.
            modules = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)]
            leaves += [each for module in modules for each in module.parameters(recurse=False)]
            gradients = result or [leaf.grad for leaf in {id(leaf): leaf for leaf in leaves}.values()]
            gradients = [getattr(each, "_local_tensor", each) for each in gradients if each is not None]
            passes.append(sorted((each.to_dense().flatten().tolist() for each in gradients), key=_order))
            torch.save(passes, f"{output}{os.environ.get('RANK', 0)}.pt")
        return result

    torch.autograd._engine_run_backward, sys.argv = watched, list(argv)
    torch.manual_seed(0)
    clones = torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved)
    with clones if saves == "cloned" else contextlib.nullcontext():
        runpy.run_path(argv[0], run_name="__main__")


def _order(values):
    return len(values), sum(map(abs, values))


if __name__ == "__main__":
    main(*sys.argv[1:])
