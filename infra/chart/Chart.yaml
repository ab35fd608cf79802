apiVersion: v2
name: turnpike
description: Relays, and pools of handlers that KEDA scales from zero. Bring an iii engine, NATS and Redis.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
