"""Small language models that are ordinary Hugging Face Transformers models."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .runtime.errors import UsageError as UsageError

__version__ = "0.2.0"

# Each name is imported when it is first used, so that `slmzoo --help` need not wait for torch.
_PUBLIC = {
    "list": "presets.registry:list_presets",
    "settings": "commands.settings:list_settings",
    "data": "commands.data:inspect_data",
    "train": "commands.train:train",
    "finetune": "commands.finetune:finetune",
    "generate": "commands.generate:generate",
    "stream": "commands.generate:stream",
    "chat": "commands.chat:ChatSession",
    "suggest": "commands.suggest:suggest",
    "classify": "commands.classify:classify",
    "serve": "commands.serve:serve",
    "load": "inference.loading:load",
    "eval": "commands.evaluate:evaluate_model",
    "compare": "commands.evaluate:compare",
    "plot": "commands.plot:plot",
    "study": "commands.study:study",
    "reproduce": "commands.reproduce:reproduce",
    "check": "commands.check:check",
    "import_checkpoint": "commands.import_checkpoint:import_checkpoint",
    "export": "commands.export:export",
    "card": "commands.card:update_card",
    "publish": "commands.publish:publish",
    "metric_path": "evaluation.metric_paths:metric_path",
    "register": "presets.registration:register",
    "get_config": "presets.model_config:get_config",
    "RouterMetricsCallback": "training.router_metrics:RouterMetricsCallback",
    "Source": "preprocessing.sources:Source",
    "Texts": "preprocessing.sources:Texts",
    "Recipe": "training.recipes:Recipe",
    "ZooTrainer": "training.trainer:ZooTrainer",
    "ZooConfig": "configuration.base:ZooConfig",
    "TransformerConfig": "configuration.base:TransformerConfig",
    "ZooModel": "modeling.base:ZooModel",
    "ZooForCausalLM": "modeling.causal_lm:ZooForCausalLM",
    "ZooForSequenceClassification": "modeling.classification:ZooForSequenceClassification",
    "ZooForTokenClassification": "modeling.classification:ZooForTokenClassification",
    "Step": "modeling.forward_context:Step",
    "Attention": "modeling.layers:Attention",
    "Block": "modeling.layers:Block",
    "Dropout": "modeling.layers:Dropout",
    "MLP": "modeling.layers:MLP",
    "make_blocks": "modeling.layers:make_blocks",
    "make_norm": "modeling.layers:make_norm",
    "Linear": "modeling.linear:Linear",
    "recall": "modeling.cache:recall",
    "remember": "modeling.cache:remember",
    "BigramConfig": "configuration.bigram:BigramConfig",
    "BigramForCausalLM": "modeling.bigram:BigramForCausalLM",
    "BigramModel": "modeling.bigram:BigramModel",
    "CharCNNConfig": "configuration.char_cnn:CharCNNConfig",
    "CharCNNForCausalLM": "modeling.char_cnn:CharCNNForCausalLM",
    "CharCNNModel": "modeling.char_cnn:CharCNNModel",
    "CharMLPConfig": "configuration.char_mlp:CharMLPConfig",
    "CharMLPForCausalLM": "modeling.char_mlp:CharMLPForCausalLM",
    "CharMLPModel": "modeling.char_mlp:CharMLPModel",
    "CharRNNConfig": "configuration.char_rnn:CharRNNConfig",
    "CharRNNForCausalLM": "modeling.char_rnn:CharRNNForCausalLM",
    "CharRNNModel": "modeling.char_rnn:CharRNNModel",
    "GDRConfig": "configuration.gdr:GDRConfig",
    "GDRForCausalLM": "modeling.gdr:GDRForCausalLM",
    "GDRForSequenceClassification": "modeling.gdr:GDRForSequenceClassification",
    "GDRForTokenClassification": "modeling.gdr:GDRForTokenClassification",
    "GDRModel": "modeling.gdr:GDRModel",
    "GPTMiniConfig": "configuration.gpt_mini:GPTMiniConfig",
    "GPTMiniForCausalLM": "modeling.gpt_mini:GPTMiniForCausalLM",
    "GPTMiniForSequenceClassification": "modeling.gpt_mini:GPTMiniForSequenceClassification",
    "GPTMiniForTokenClassification": "modeling.gpt_mini:GPTMiniForTokenClassification",
    "GPTMiniModel": "modeling.gpt_mini:GPTMiniModel",
    "IndicGPTConfig": "configuration.indic_gpt:IndicGPTConfig",
    "IndicGPTForCausalLM": "modeling.indic_gpt:IndicGPTForCausalLM",
    "IndicGPTForSequenceClassification": "modeling.indic_gpt:IndicGPTForSequenceClassification",
    "IndicGPTForTokenClassification": "modeling.indic_gpt:IndicGPTForTokenClassification",
    "IndicGPTModel": "modeling.indic_gpt:IndicGPTModel",
    "MoRConfig": "configuration.mor:MoRConfig",
    "MoRForCausalLM": "modeling.mor:MoRForCausalLM",
    "MoRForSequenceClassification": "modeling.mor:MoRForSequenceClassification",
    "MoRForTokenClassification": "modeling.mor:MoRForTokenClassification",
    "MoRModel": "modeling.mor:MoRModel",
    "SprintConfig": "configuration.sprint:SprintConfig",
    "SprintForCausalLM": "modeling.sprint:SprintForCausalLM",
    "SprintForSequenceClassification": "modeling.sprint:SprintForSequenceClassification",
    "SprintForTokenClassification": "modeling.sprint:SprintForTokenClassification",
    "SprintModel": "modeling.sprint:SprintModel",
}

if TYPE_CHECKING:  # The same names, where type checkers can see them.
    from .commands.card import update_card as card
    from .commands.chat import ChatSession as chat
    from .commands.check import check as check
    from .commands.classify import classify as classify
    from .commands.data import inspect_data as data
    from .commands.evaluate import compare as compare
    from .commands.evaluate import evaluate_model as eval
    from .commands.export import export as export
    from .commands.finetune import finetune as finetune
    from .commands.generate import generate as generate
    from .commands.generate import stream as stream
    from .commands.import_checkpoint import import_checkpoint as import_checkpoint
    from .commands.plot import plot as plot
    from .commands.publish import publish as publish
    from .commands.reproduce import reproduce as reproduce
    from .commands.serve import serve as serve
    from .commands.settings import list_settings as settings
    from .commands.study import study as study
    from .commands.suggest import suggest as suggest
    from .commands.train import train as train
    from .configuration.base import TransformerConfig as TransformerConfig
    from .configuration.base import ZooConfig as ZooConfig
    from .configuration.bigram import BigramConfig as BigramConfig
    from .configuration.char_cnn import CharCNNConfig as CharCNNConfig
    from .configuration.char_mlp import CharMLPConfig as CharMLPConfig
    from .configuration.char_rnn import CharRNNConfig as CharRNNConfig
    from .configuration.gdr import GDRConfig as GDRConfig
    from .configuration.gpt_mini import GPTMiniConfig as GPTMiniConfig
    from .configuration.indic_gpt import IndicGPTConfig as IndicGPTConfig
    from .configuration.mor import MoRConfig as MoRConfig
    from .configuration.sprint import SprintConfig as SprintConfig
    from .evaluation.metric_paths import metric_path as metric_path
    from .inference.loading import load as load
    from .modeling.base import ZooModel as ZooModel
    from .modeling.bigram import BigramForCausalLM as BigramForCausalLM
    from .modeling.bigram import BigramModel as BigramModel
    from .modeling.cache import recall as recall
    from .modeling.cache import remember as remember
    from .modeling.causal_lm import ZooForCausalLM as ZooForCausalLM
    from .modeling.char_cnn import CharCNNForCausalLM as CharCNNForCausalLM
    from .modeling.char_cnn import CharCNNModel as CharCNNModel
    from .modeling.char_mlp import CharMLPForCausalLM as CharMLPForCausalLM
    from .modeling.char_mlp import CharMLPModel as CharMLPModel
    from .modeling.char_rnn import CharRNNForCausalLM as CharRNNForCausalLM
    from .modeling.char_rnn import CharRNNModel as CharRNNModel
    from .modeling.classification import ZooForSequenceClassification as ZooForSequenceClassification
    from .modeling.classification import ZooForTokenClassification as ZooForTokenClassification
    from .modeling.forward_context import Step as Step
    from .modeling.gdr import GDRForCausalLM as GDRForCausalLM
    from .modeling.gdr import GDRForSequenceClassification as GDRForSequenceClassification
    from .modeling.gdr import GDRForTokenClassification as GDRForTokenClassification
    from .modeling.gdr import GDRModel as GDRModel
    from .modeling.gpt_mini import GPTMiniForCausalLM as GPTMiniForCausalLM
    from .modeling.gpt_mini import GPTMiniForSequenceClassification as GPTMiniForSequenceClassification
    from .modeling.gpt_mini import GPTMiniForTokenClassification as GPTMiniForTokenClassification
    from .modeling.gpt_mini import GPTMiniModel as GPTMiniModel
    from .modeling.indic_gpt import IndicGPTForCausalLM as IndicGPTForCausalLM
    from .modeling.indic_gpt import IndicGPTForSequenceClassification as IndicGPTForSequenceClassification
    from .modeling.indic_gpt import IndicGPTForTokenClassification as IndicGPTForTokenClassification
    from .modeling.indic_gpt import IndicGPTModel as IndicGPTModel
    from .modeling.layers import MLP as MLP
    from .modeling.layers import Attention as Attention
    from .modeling.layers import Block as Block
    from .modeling.layers import Dropout as Dropout
    from .modeling.layers import make_blocks as make_blocks
    from .modeling.layers import make_norm as make_norm
    from .modeling.linear import Linear as Linear
    from .modeling.mor import MoRForCausalLM as MoRForCausalLM
    from .modeling.mor import MoRForSequenceClassification as MoRForSequenceClassification
    from .modeling.mor import MoRForTokenClassification as MoRForTokenClassification
    from .modeling.mor import MoRModel as MoRModel
    from .modeling.sprint import SprintForCausalLM as SprintForCausalLM
    from .modeling.sprint import SprintForSequenceClassification as SprintForSequenceClassification
    from .modeling.sprint import SprintForTokenClassification as SprintForTokenClassification
    from .modeling.sprint import SprintModel as SprintModel
    from .preprocessing.sources import Source as Source
    from .preprocessing.sources import Texts as Texts
    from .presets.model_config import get_config as get_config
    from .presets.registration import register as register
    from .presets.registry import list_presets as list
    from .training.recipes import Recipe as Recipe
    from .training.router_metrics import RouterMetricsCallback as RouterMetricsCallback
    from .training.trainer import ZooTrainer as ZooTrainer
else:  # A type checker would accept any name if it saw this function.

    def __getattr__(name: str) -> object:
        if name in _PUBLIC:
            module, attribute = _PUBLIC[name].split(":")
            return getattr(import_module(f".{module}", __name__), attribute)
        if name.endswith(("Config", "Model", "ForCausalLM", "Classification")):
            registered_classes = import_module(".modeling.registry", __name__).CLASSES
            if name in registered_classes:
                return registered_classes[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> Sequence[str]:
    return [*_PUBLIC, "UsageError", "__version__"]


def _register_architectures() -> None:
    import_module(".modeling.registry", __name__)


class _TransformersImportHook:
    """Registers the zoo as soon as Transformers is imported, so that `slmzoo --help` need not wait for torch."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "transformers":
            return None
        finders = [*_list_other_finders(), PathFinder]
        spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                sys.meta_path[:] = _list_other_finders()
                _register_architectures()

            spec.loader.exec_module = execute_and_register
        return spec


def _list_other_finders() -> Any:
    """Return `sys.meta_path` without our hooks, compared by name because reloading the package redefines the class."""
    return [finder for finder in sys.meta_path if type(finder).__name__ != _TransformersImportHook.__name__]


if sys.modules.get("transformers"):
    _register_architectures()
else:
    sys.meta_path.insert(0, _TransformersImportHook())
