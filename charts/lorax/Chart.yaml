apiVersion: v2
name: lorax
description: One base model and any number of LoRA adapters, served at close to the base model's speed
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
