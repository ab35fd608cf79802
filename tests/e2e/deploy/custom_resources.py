"""Checks custom resources, given as a JSON list on standard input. It runs in the validators' environment."""

import json
import sys

from cloudcoil.models.keda.v1alpha1 import ScaledObject
from cloudcoil.models.prometheus_operator.v1 import PodMonitor, PrometheusRule

MODELS = {model.__name__: model for model in (ScaledObject, PodMonitor, PrometheusRule)}

for resource in json.load(sys.stdin):
    MODELS[resource["kind"]].model_validate_json(json.dumps(resource), strict=True, extra="forbid")
