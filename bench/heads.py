"""Every solved head on the features that one run with a test split has kept: `python bench/heads.py RUN`.

A head's time is the run's own, with this head's solving in place of the run's. For the AUROC, the model
before the last task has to tell the held-out images of that task from those of the classes that it knows.
"""

import sys
import time

import torch
from sklearn.metrics import roc_auc_score

from cpns.configs.methods import default_settings
from cpns.configs.stored import restore_config
from cpns.engine.closed_form.fitting import fit_head, near_copy_groups
from cpns.engine.closed_form.store import FeatureStore
from cpns.engine.evaluation.metrics import top_percent
from cpns.engine.methods.build import make_method
from cpns.engine.storage.checkpoint import finished_tasks
from cpns.engine.storage.run_folder import finished_checkpoint


@torch.no_grad()
def main(run: str) -> None:
    checkpoint = finished_checkpoint(run)
    config, tasks = restore_config(checkpoint["config"]), finished_tasks(checkpoint)
    store = FeatureStore(checkpoint["features"])
    everyone = store.labelled(store.rows(held_out=True))
    reading = sum(task["seconds"] - task["time"]["solving"] for task in checkpoint["history"])
    print("method\tAvg\tLast\tseconds\tsolving\tmodel MB\tcheckpoint MB\tAUROC")
    for name in ("ncm", "ridge", "ranpac"):
        config.method = default_settings("method")[name]
        method, accuracy, solving, auroc = make_method(config), [], 0.0, float("nan")
        for task in tasks:
            so_far = store.selected(store.state()["labels"] < task.num_seen)
            started = time.perf_counter()
            so_far.update(groups=near_copy_groups(so_far))
            fit_head(method, so_far)
            solving += time.perf_counter() - started
            model = method.classifier()
            accuracy.append(top_percent(*so_far.held_out_logits(method), 1))
            if task.index == len(tasks) - 2:
                unseen = everyone.labels >= task.num_seen
                auroc = roc_auc_score(unseen, model.head.rejection_score(everyone.features))
        stored = sum(tensor.nbytes for tensor in (*method.state_dict().values(), store.state()["values"]))
        figures = (sum(accuracy) / len(tasks), accuracy[-1], reading + solving, solving)
        cells = [f"{figure:.1f}" for figure in (*figures, 4 * model.size() / 1e6, stored / 1e6)]
        print(name, *cells, f"{auroc:.3f}", sep="\t")


if __name__ == "__main__":
    main(sys.argv[1])
