apiVersion: v2
name: runlog
description: A durable runtime for LLM agents
type: application
version: 0.1.0
appVersion: 0.1.0
# gRPC probes are stable since Kubernetes 1.27.
kubeVersion: ">=1.27.0-0"
