from ..configuration.indic_gpt import IndicGPTConfig
from .classification import ZooForSequenceClassification, ZooForTokenClassification
from .gpt import GPTForCausalLM, GPTModel


class IndicGPTModel(GPTModel):
    config_class = IndicGPTConfig


class IndicGPTForCausalLM(GPTForCausalLM):
    config_class = IndicGPTConfig
    model_class = IndicGPTModel


class IndicGPTForSequenceClassification(ZooForSequenceClassification):
    config_class = IndicGPTConfig
    model_class = IndicGPTModel


class IndicGPTForTokenClassification(ZooForTokenClassification):
    config_class = IndicGPTConfig
    model_class = IndicGPTModel
