"""What an operator reads: the doctor, the line about speed, metrics, logs and traces."""

import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch

from .harness import OFFLINE, SMALL, launcher_path, serve, wait_for

TIMED = ["memory_bandwidth", "matmul"]


def doctor(*flags, env=None):
    command = [launcher_path(), "doctor", *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}))


def statuses(diagnosis):
    assert all(set(finding) == {"check", "status", "detail", "remedy"} for finding in diagnosis["findings"])
    assert all(finding["remedy"] for finding in diagnosis["findings"] if finding["status"] != "ok")
    return {finding["check"]: finding["status"] for finding in reversed(diagnosis["findings"])}


def test_having_no_gpu_is_a_warning(tmp_path):
    done = doctor("--json", env={"CUDA_VISIBLE_DEVICES": "", "CACHE_DIR": str(tmp_path)})
    diagnosis = json.loads(done.stdout)
    assert (done.returncode, diagnosis["status"]) == (0, "warn")
    assert statuses(diagnosis).items() >= {"driver": "warn", "torch": "ok", "shared_memory": "ok"}.items()
    assert str(tmp_path) in done.stdout


def test_a_python_that_cannot_run_the_checks_is_a_failure_with_a_remedy():
    done = doctor(env={"LORAX_PYTHON": "false"})
    assert done.returncode == 1
    assert re.match(r"fail +python +`false` cannot run the checks.*\n +Remedy: .*LORAX_PYTHON", done.stdout)


@pytest.mark.gpu
def test_the_doctor_passes_on_a_real_card(tmp_path):
    done = doctor("--json", "--cache-dir", tmp_path)
    print(done.stdout, done.stderr)
    found = statuses(json.loads(done.stdout))
    assert done.returncode == 0 and "fail" not in found.values()
    assert {found[check] for check in ["driver", "torch", "compiler", *TIMED]} == {"ok"}
    assert found["host_to_device"] != "unknown"  # how fast it is depends on the host as much as on the card
    assert found.keys() >= {"reset", "remapped_rows", "ecc", "throttling", "pcie", "other_processes"}
    assert torch.cuda.get_device_name() in done.stdout, "NVML did not find the card by torch's UUID"


@pytest.mark.gpu
def test_a_server_on_a_real_card_knows_its_floor_and_watches_the_card(cases, tmp_path):
    with serve(cases.base(), tmp_path, *SMALL, device="cuda", env=OFFLINE) as server:
        server.generate("Hello", max_new_tokens=8)
        wait_for(lambda: "reset" in statuses(server.http.get("/diagnostics").json()), 60, server)
        diagnosis = server.http.get("/diagnostics").json()
        print(server.output, json.dumps(diagnosis, indent=1))
        assert diagnosis["status"] != "fail" and server.http.get("/health").status_code == 200
        assert {statuses(diagnosis)[check] for check in ["speed", *TIMED]} == {"ok"}
        assert 0 < server.metric("lorax_step_floor_seconds") < server.metric("lorax_step_startup_seconds")


def test_a_server_logs_its_speed_and_capacity_and_has_diagnostics(server):
    step, tokens = re.search(
        r"A one-token step takes ([\d.]+) ms; .* KV capacity: (\d+) tokens", server.output
    ).groups()
    info = server.http.get("/info").json()
    assert int(tokens) == info["pool_bytes"] // info["kv_bytes_per_token"]
    assert 0 < float(step) == pytest.approx(server.metric("lorax_step_startup_seconds") * 1e3, abs=0.01)
    assert statuses(server.http.get("/diagnostics").json()).keys() >= {"driver", "torch", "disk", "speed"}


def test_prometheus_own_parser_reads_the_metrics(server, cases):
    from prometheus_client.parser import text_string_to_metric_families

    case = cases["rank-16"]
    server.generate(case.prompt, adapter_id=case.adapter, max_new_tokens=3)
    families = {family.name: family for family in text_string_to_metric_families(server.http.get("/metrics").text)}
    assert [name for name, family in families.items() if family.type == "unknown"] == []
    # A server without keys has no tenants to count.
    of_tenants = {f"lorax_tenant_{name}" for name in ("requests", "prompt_tokens", "generated_tokens")}
    assert {name for name, family in families.items() if not family.samples} == of_tenants
    assert "running_lora_adapters" in families["vllm:lora_requests_info"].samples[0].labels
    *buckets, _, count = families["lorax_request_duration"].samples
    assert [bucket.value for bucket in buckets] == sorted(bucket.value for bucket in buckets)
    assert buckets[-1].value == count.value == server.metric("lorax_request_success") > 0


@pytest.fixture
def collector():
    """OpenTelemetry's own service definition and decoder. Yields its address, and the list of what it was sent."""
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

    received = []

    class Collector(service.TraceServiceServicer):
        def Export(self, request, context):  # noqa: N802
            received.extend(request.resource_spans)
            return messages.ExportTraceServiceResponse()

    listener = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(Collector(), listener)
    port = listener.add_insecure_port("127.0.0.1:0")
    listener.start()
    yield f"127.0.0.1:{port}", received
    listener.stop(0)


def attributes(holder):
    return {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in holder.attributes}


def test_logs_and_traces_follow_a_request_and_hold_none_of_its_text(cases, collector, tmp_path):
    (address, received), case = collector, cases["rank-16"]
    trace, parent, prompt, key = "ab" * 16, "cd" * 8, "The zebra's password is", "hf_quagga_quagga"
    flags = [*SMALL, "--adapter-root", cases.folder, "--json-output", "--otlp-endpoint", address]
    with serve(cases.base(), tmp_path, *flags, env=OFFLINE | {"LOG_LEVEL": "trace"}) as server:
        headers = {"x-request-id": "job-7", "traceparent": f"00-{trace}-{parent}-01", "authorization": f"Bearer {key}"}
        parameters = {"adapter_id": case.adapter, "max_new_tokens": 12, "ignore_eos_token": True, "details": True}
        answer = server.http.post(
            "/generate", json={"inputs": prompt, "parameters": parameters}, headers=headers
        ).json()
        refused = server.post(prompt, api_token=key, adapter_id="org/secret", **{prompt: 1})
        assert refused.status_code == 422 and "zebra" in refused.text
        missing = server.post(prompt, adapter_id="absent")
    # The spans were still waiting when the server was stopped.

    lines = {line.get("request_id"): line for line in map(json.loads, server.output.splitlines())}
    prompt_tokens = answer["details"]["prompt_tokens"]
    expected = {"route": "/generate", "adapter": case.adapter, "outcome": "success", "trace_id": trace}
    assert lines["job-7"].items() >= (expected | {"prompt_tokens": prompt_tokens, "generated_tokens": 12}).items()
    expected = {"outcome": "validation", "adapter": "__private__", "error": "unknown field"}
    assert lines[refused.headers["x-request-id"]].items() >= expected.items()
    expected = {"adapter": "absent", "error": missing.json()["error"]}
    assert lines[missing.headers["x-request-id"]].items() >= expected.items()
    for secret in ["zebra", "quagga", json.dumps(answer["generated_text"], ensure_ascii=False)[1:-1]]:
        assert secret not in server.output + str(received)

    assert attributes(received[0].resource)["service.name"] == "lorax"
    spans = [span for resource in received for scope in resource.scope_spans for span in scope.spans]
    *phases, call = [span for span in spans if span.trace_id.hex() == trace]
    assert (call.name, call.parent_span_id.hex()) == ("POST /generate", parent)
    counts = {"gen_ai.usage.input_tokens": prompt_tokens, "gen_ai.usage.output_tokens": 12}
    assert attributes(call).items() >= (counts | {"lorax.request_id": "job-7", "lorax.adapter": case.adapter}).items()
    assert [phase.name for phase in phases] == ["validate", "queue", "prefill", "decode"]
    assert {phase.parent_span_id for phase in phases} == {call.span_id}
    times = [time for phase in phases for time in (phase.start_time_unix_nano, phase.end_time_unix_nano)]
    assert call.start_time_unix_nano == times[0] < times[-1] <= call.end_time_unix_nano and times == sorted(times)
    failed, _missing = [span for span in spans if span.trace_id.hex() != trace]
    assert (failed.status.code, failed.status.message) == (failed.status.STATUS_CODE_ERROR, "validation")
