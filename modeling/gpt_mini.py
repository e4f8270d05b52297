from ..configuration.gpt_mini import GPTMiniConfig
from .classification import ZooForSequenceClassification, ZooForTokenClassification
from .gpt import GPTForCausalLM, GPTModel


class GPTMiniModel(GPTModel):
    config_class = GPTMiniConfig


class GPTMiniForCausalLM(GPTForCausalLM):
    config_class = GPTMiniConfig
    model_class = GPTMiniModel


class GPTMiniForSequenceClassification(ZooForSequenceClassification):
    config_class = GPTMiniConfig
    model_class = GPTMiniModel


class GPTMiniForTokenClassification(ZooForTokenClassification):
    config_class = GPTMiniConfig
    model_class = GPTMiniModel
