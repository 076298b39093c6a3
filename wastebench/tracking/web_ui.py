"""MLflow's web app for `wastebench ui`. It opens on the latest runs with score columns, and disables the assistant.

MLflow stores these preferences in the browser's localStorage and has no server setting for them, so a script is
injected into its page. Metric columns that the user selected are kept.
"""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from .tracker import Tracker

ASSISTANT_PATH = "/ajax-api/3.0/mlflow/assistant"
SCORE_SUFFIXES = ("_accuracy", "_f1_macro")
COST_METRICS = ("train_seconds", "model_size_bytes", "latency_seconds")
MAX_SAMPLED_RUNS = 20

INJECTED_HEAD = """<style>[data-assistant-ui] { display: none !important }</style><script>
const {columns, start} = SETTINGS;
localStorage.setItem("mlflow.workflowType_v1", '"machine_learning"');
localStorage.setItem("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true");
localStorage.setItem("mlflow.assistant.panelOpen_v1", "false");
for (const [experiment, selectedColumns] of Object.entries(columns)) {
  const key = `MLflowLocalStorage-1.1-ExperimentPage-["${experiment}"]-ReactComponentState`;
  const state = JSON.parse(localStorage.getItem(key)) ?? {};
  if (!state.selectedColumns?.some(column => column.startsWith("metrics.")))
    localStorage.setItem(key, JSON.stringify({...state, selectedColumns}));
}
if (!location.hash) location.replace(start);
</script></head>"""


def get_page_settings(client: Any) -> dict[str, Any]:
    """Returns the metric columns of each experiment, and the route of the experiment with the latest run."""
    columns = {}
    latest_time, start_route = 0, "#/experiments"
    for experiment in client.search_experiments():
        experiment_id = experiment.experiment_id
        if runs := client.search_runs([experiment_id], max_results=MAX_SAMPLED_RUNS):
            scores = {
                name for run in runs for name in run.data.metrics if name.endswith(SCORE_SUFFIXES) and "/" not in name
            }
            columns[experiment_id] = [f"metrics.`{name}`" for name in (*sorted(scores), *COST_METRICS)]
            latest_time, start_route = max(
                (latest_time, start_route), (runs[0].info.start_time, f"#/experiments/{experiment_id}/runs")
            )
    return {"columns": columns, "start": f"{start_route}?workflowType=machine_learning"}


def create_app() -> Any:
    from mlflow.server.fastapi_app import app
    from starlette.concurrency import run_in_threadpool
    from starlette.responses import HTMLResponse, Response

    client = Tracker().client

    @app.middleware("http")  # type: ignore[untyped-decorator]
    async def customize_response(request: Any, call_next: Callable[[Any], Awaitable[Any]]) -> Any:
        if request.url.path.startswith(ASSISTANT_PATH):  # it can run commands and send data to an LLM provider
            return Response(status_code=404)
        if request.url.path != "/":
            return await call_next(request)
        request.scope["headers"] = [pair for pair in request.scope["headers"] if not pair[0].startswith(b"if-")]
        response = await call_next(request)
        if response.status_code != 200:
            return response
        page = b"".join([chunk async for chunk in response.body_iterator]).decode()
        text = json.dumps(await run_in_threadpool(get_page_settings, client)).replace("<", "\\u003c")
        security_headers = {
            name: value for name, value in response.headers.items() if name.startswith(("x-", "content-security"))
        }
        return HTMLResponse(
            page.replace("</head>", INJECTED_HEAD.replace("SETTINGS", text), 1), headers=security_headers
        )

    return app
