"""A Trainer for zoo models on any dataset."""

import copy
import uuid
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, HfApi
from torch import nn
from transformers import Trainer
from transformers.trainer_utils import HubStrategy

from ..cards.staging import publish_trainer_output
from ..cards.update import save_merge_base, save_with_card
from ..inference.loading import get_display_name, get_hub_id
from ..records.run_record import RECORD_FILE, RunRecord, read_record
from ..records.schema import LogEntry, ModelMetadata, TrainingStats
from ..records.weights_digest import hash_weight_files
from ..runtime.atomic_io import stage_directory
from ..runtime.errors import UsageError
from .router_metrics import RouterMetrics


class ZooTrainer(Trainer):
    """A Trainer that never holds the full logits, logs router loss separately, and uploads like `slmzoo publish`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Stock uploads during training would send pickles.
        self.args.hub_strategy = HubStrategy.END
        self.router_metrics = RouterMetrics(self.args.device)

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if return_outputs or self.label_smoother or self.compute_loss_func:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        result: Any = super().compute_loss(model, {**inputs, "return_logits": False}, True, num_items_in_batch)
        loss, outputs = result
        self.router_metrics.add(inputs | {"num_items_in_batch": num_items_in_batch}, outputs)
        return loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs.update(self.router_metrics.pop_means())
        super().log(logs, start_time)

    def create_model_card(self, *_: object, **__: object) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Write slmzoo's card instead of the generic one."""
        model: Any = self.model
        directory = Path(str(self.args.output_dir))
        if not self.is_world_process_zero():
            return
        previous_record = read_record(directory) if (directory / RECORD_FILE).exists() else None
        # Recorded metrics are kept only if the weights digest matches.
        if previous_record and previous_record.weights_digest == hash_weight_files(directory)[0]:
            return save_with_card(directory, previous_record)
        origin = model.name_or_path
        record = RunRecord(
            "unknown" if not self.state.global_step else "finetuned" if origin else "trained",
            run_id=previous_record.run_id if previous_record and previous_record.run_id else uuid.uuid4().hex,
            about=ModelMetadata(base_model=get_hub_id(origin), origin=get_display_name(origin) if origin else None),
            parameters=hash_weight_files(directory)[1],
            training=TrainingStats(self.state.global_step),
            curve=[
                LogEntry(int(log["step"]), log.get("lm_loss", log["loss"]))
                for log in self.state.log_history
                if "loss" in log
            ],
        )
        save_with_card(directory, record)

    def init_hf_repo(self, *_: object, **__: object) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Do nothing: the repo is created at upload time, after the checks."""

    def save_whole_model(self) -> None:
        """Save the model. An adapter is merged into a copy, which loads without PEFT."""
        model: Any = self.accelerator.unwrap_model(self.model)
        directory = Path(str(self.args.output_dir))
        if not hasattr(model, "merge_and_unload"):
            return self.save_model(str(directory), True)
        if self.is_world_process_zero():
            with stage_directory(directory) as staging:
                copy.deepcopy(model).merge_and_unload().save_pretrained(staging)
                if tokenizer := self.processing_class or getattr(self.data_collator, "tokenizer", None):
                    tokenizer.save_pretrained(staging)

    def push_to_hub(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        replace: bool = False,
        **_: object,
    ) -> CommitInfo | None:
        """Save the model, write its card and upload both.

        Args:
            commit_message: The commit's title.
            blocking: Ignored: the call always waits for the upload.
            token: A Hub token with write access.
            revision: The branch.
            private: Applies to a new repo only, which is private unless this is False.
            replace: Allow overwriting another model, or a card that was edited on the Hub.

        Returns:
            The commit, or None outside the main process.

        Raises:
            UsageError: If a check or the upload fails.
        """
        directory = Path(str(self.args.output_dir))
        token = token or self.args.hub_token
        if hasattr(self.model, "active_peft_config") and self.model.active_peft_config.is_prompt_learning:  # pyright: ignore[reportAttributeAccessIssue, reportOptionalMemberAccess]
            raise UsageError("A learned prompt cannot be merged into its model. Upload it with model.push_to_hub.")
        if self.is_world_process_zero():
            save_merge_base(directory)
        self.save_whole_model()
        self.create_model_card()
        if not self.is_world_process_zero():
            return None
        repo = self.args.hub_model_id or directory.resolve().name
        private = self.args.hub_private_repo if private is None else private
        message = commit_message or "End of training"
        branch = revision or self.args.hub_revision
        return publish_trainer_output(HfApi(token=token), directory, repo, message, branch, private is False, replace)
