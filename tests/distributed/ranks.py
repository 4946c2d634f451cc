"""The functions that a test's ranks run. Their processes are forked from a server that has already imported torch."""

import os
import resource
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch._dynamo  # the optimizers import it, which is slow

import detection.training.trainer  # noqa: F401
from detection.cli import main
from detection.config import make_config
from detection.data import read_dataset
from detection.models.detector import build_detector
from detection.partitions.partitions import Partitions
from detection.runtime.device import DeviceContext
from detection.training.batches import TrainingBatches
from detection.training.configuration import ConfigRequest
from detection.training.start import build_initial_model
from detection.training.train_step import TrainStep
from detection.utils import distributed


def run_rank(function_name, arguments, environment, log_path):
    os.setsid()  # so that a signal can be sent to it and its loader workers, as a scheduler would
    os.environ.update(environment)
    torch.set_num_threads(1)
    sys.stdout = sys.stderr = Path(log_path).open("a", buffering=1)  # noqa: SIM115
    sys.exit(globals()[function_name](*arguments))


def run_command(*arguments):
    return main(arguments)


def run_command_on_full_disk(*arguments):
    resource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000, 3_000_000))  # enough for best.pt, but not for last.pt
    return main(arguments)


def run_compiled_steps(dataset_directory, result_prefix):
    """Train on growing samples with and without torch.compile. For speed, the backend only traces."""
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compile = partial(torch.compile, backend=record_graph, fullgraph=True)  # raises on a graph break
    with distributed.join_process_group():
        options = {"backbone": "test_resnet", "pretrained_backbone": False, "neck_width": 16, "precision": "fp32"}
        options |= {"arch": "strata", "img_size": 96, "start_scale": 0.6, "batch_size": 4, "device": "cpu"}
        dataset = read_dataset(dataset_directory)
        losses = {False: [], True: []}
        graph_counts = {}
        for is_compiled, step_losses in losses.items():
            config = make_config(options, {"compile": is_compiled})
            train_step = TrainStep(build_detector(config, dataset.class_names, {}), DeviceContext.from_config(config))
            for index in range(3):
                batch, _ = TrainingBatches(dataset, config).load_batch(index, progress=min(index, 1))
                step_losses.append(train_step.run(batch, 0.1)["loss"])
                graph_counts[batch.images.shape[2]] = len(graphs)
        torch.save((losses, graph_counts), f"{result_prefix}{distributed.get_rank()}")


def run_one_step(dataset_directory, result_prefix):
    """Take one SGD step with frozen BatchNorm statistics, on a batch in which only the first image has objects."""
    with distributed.join_process_group():
        options = {"opt": "sgd", "lr": 1, "batch_size": 5, "img_size": 64, "clip_grad": 0, "precision": "fp32"}
        dataset = read_dataset(dataset_directory)
        model, _ = build_initial_model(
            Partitions.from_dataset(dataset, "random"), ConfigRequest("yolov2-demo", options | {"device": "cpu"})
        )
        config = model.config
        first_image_index = TrainingBatches(dataset, config).get_image_index(0, 0)
        boxes = dataset.boxes[dataset.boxes.image_indices == first_image_index]
        batch, _ = TrainingBatches(replace(dataset, boxes=boxes), config).load_batch(0)
        assert bool((batch.labels >= 0).any()) == distributed.is_main_process()
        train_step = TrainStep(model, DeviceContext.from_config(config))
        train_step.fused_model.eval()
        gradients = []
        train_step.optimizer.register_step_pre_hook(
            lambda *_: gradients.extend(parameter.grad.clone() for parameter in train_step.trainable_parameters)
        )
        loss = train_step.run(batch, 1)
        torch.save((loss, gradients), f"{result_prefix}{distributed.get_rank()}")
