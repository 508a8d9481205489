"""Runs Helm on the chart."""

import json
import os
import subprocess
from pathlib import Path

import yaml

from ..dockerfile import ROOT

CHART = ROOT / "charts/lorax"
EXAMPLES = ["default", *sorted(file.name.removesuffix("-values.yaml") for file in (CHART / "ci").iterdir())]


class Helm:
    def __init__(self, tools: Path, kubeconfig: Path | str = os.devnull):
        self.program = tools / "kubernetes/bin/helm"
        # Never the cluster of whoever runs the tests.
        self.environment = {"PATH": os.defpath, "HOME": str(tools / "kubernetes"), "KUBECONFIG": str(kubeconfig)}

    def run(self, *arguments, example="default", values=None) -> subprocess.CompletedProcess:
        files = [] if example == "default" else ["--values", CHART / f"ci/{example}-values.yaml"]
        return self.bare(*arguments, CHART, *files, "--values", "-", stdin=json.dumps(values or {}))

    def bare(self, *arguments, stdin="") -> subprocess.CompletedProcess:
        command = [self.program, *arguments]
        return subprocess.run(command, input=stdin, env=self.environment, capture_output=True, text=True)

    def template(self, example="default", values=None, release="demo", namespace="default") -> str:
        result = self.run("template", "--namespace", namespace, release, example=example, values=values)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def render(self, *arguments, **options) -> "Objects":
        return Objects(filter(None, yaml.safe_load_all(self.template(*arguments, **options))))


class Objects(list):
    def all(self, kind: str) -> list[dict]:
        return [found for found in self if found["kind"] == kind]

    def one(self, kind: str, name: str = "demo-lorax") -> dict:
        (found,) = (found for found in self.all(kind) if found["metadata"]["name"] == name)
        return found

    @property
    def pod(self) -> dict:
        return self.one("Deployment")["spec"]["template"]["spec"]

    @property
    def container(self) -> dict:
        return self.pod["containers"][0]

    @property
    def picker(self) -> dict:
        return self.one("Deployment", "demo-lorax-picker")["spec"]["template"]["spec"]["containers"][0]

    @property
    def picker_config(self) -> dict:
        (argument,) = (argument for argument in self.picker["args"] if argument.startswith("--config-text="))
        return yaml.safe_load(argument.partition("=")[2])
