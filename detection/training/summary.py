"""A finished run's summary and HTML report."""

from detection.data import Instances
from detection.inference.checkpoint import Checkpoint
from detection.inference.predictor import DatasetPredictions
from detection.metrics.scoring import MetricsDict, compute_metrics
from detection.partitions.fingerprint import compute_fingerprint, hash_fingerprint
from detection.partitions.partitions import Partitions
from detection.reporting.report import write_run_report
from detection.training.history import EpochRecord
from detection.training.run_directory import RunDirectory
from detection.transforms.geometry import ResizePolicy


class SummaryBuilder:
    """Describe the run that starts from `checkpoint`. `model_size` is the result of `Detector.size`."""

    def __init__(self, partitions: Partitions, checkpoint: Checkpoint, model_size: dict[str, int]) -> None:
        self.partitions = partitions
        self.checkpoint = checkpoint
        self.model_size = model_size
        # These read the image files, which may be deleted before the run ends.
        validation = partitions.val
        self.validation_digest = hash_fingerprint(compute_fingerprint(validation))
        self.leaked_image_count = int(checkpoint.training_image_hashes.match_images(validation).sum())

    def describe_model(self) -> str:
        config = self.checkpoint.config
        description = config.arch
        if hasattr(config, "backbone"):
            description += f" on {config.backbone}"
        if config.frozen_stride:
            description += f", frozen up to stride {config.frozen_stride}"
        elif config.freeze_blocks:
            description += f", frozen up to block {config.freeze_blocks}"
        width, height = config.input_size
        return f"{description}, {width} × {height} px, {self.model_size['parameters']:,} parameters"

    def build_summary(self, predictions: DatasetPredictions, best_epoch: int, epoch_count: int) -> MetricsDict:
        """Return the content of summary.json, given the best epoch's predictions on the validation partition."""
        checkpoint = self.checkpoint
        config = checkpoint.config
        validation = self.partitions.val
        # The images of the stored split that failed the dataset checks before training.
        excluded_count = len(checkpoint.split.partitions.get("val", validation)) - len(validation)
        summary: MetricsDict = {
            **compute_metrics(validation, predictions.boxes, config.threshold, tuned_on="val"),
            "parameters": self.model_size["parameters"],
            "macs": self.model_size["macs"],
            "best_epoch": best_epoch,
            "epochs": epoch_count,
            "chosen": checkpoint.chosen,
            "data": validation.root.resolve().name,
            "data_digest": hash_fingerprint(checkpoint.data),
            "scored_on": f"{len(validation):,} ({self.validation_digest})",
            "images_trained_on": self.leaked_image_count,
            "images_unreadable": excluded_count + len(predictions.unreadable),
        }
        if config.fixed_threshold is not None:
            summary["at_fixed_threshold"] = compute_metrics(
                validation, predictions.boxes, config.fixed_threshold, with_coco=False
            )
        return summary

    def write_report(
        self, run_directory: RunDirectory, summary: MetricsDict, predictions: Instances, records: list[EpochRecord]
    ) -> None:
        training = self.partitions.train
        scaled_sizes = ResizePolicy.from_config(self.checkpoint.config).get_scaled_sizes(training.sizes)
        write_run_report(
            run_directory.report_path,
            title=f"Training run {run_directory.path.name}",
            model=self.describe_model(),
            training=training,
            validation=self.partitions.val,
            predictions=predictions,
            summary=summary,
            history=records,
            plan=self.checkpoint.plan,
            input_scale=scaled_sizes / training.sizes,
            groups=self.partitions.get_group_ids("val"),
        )
