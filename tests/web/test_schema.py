"""The OpenAPI schema: explicit public names, and conformance under Schemathesis's requests."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from nearshot.web.jobs import BackgroundJob, JobManager
from nearshot.web.routes import duplicates, search, training
from nearshot.web.routes.library import router as library_router
from nearshot.web.routes.schemas.base import RequestModel, ResponseModel
from nearshot.web.routes.schemas.search import ListingParameters

with_few_examples = settings(
    max_examples=8,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


def iter_subclasses(base_class):
    for subclass in base_class.__subclasses__():
        yield subclass
        yield from iter_subclasses(subclass)


def test_every_route_declares_operation_id():
    for router in (duplicates.router, library_router, search.router, training.router):
        for route in router.routes:
            assert route.operation_id, route.path


@pytest.mark.parametrize("base_class", [RequestModel, ResponseModel])
def test_every_model_declares_public_names(base_class):
    models = list(iter_subclasses(base_class))
    assert models
    for model in models:
        # A query string model is flattened into parameters, so it has no schema name.
        if not issubclass(model, ListingParameters):
            assert model.model_config.get("title"), model.__name__
        for field_name, field in model.model_fields.items():
            alias = field.alias if base_class is RequestModel else field.serialization_alias
            assert alias, f"{model.__name__}.{field_name}"


def test_generated_requests_conform_to_schema_without_server_errors(
    start_server, album_library, monkeypatch
):
    # Avoids spawning hundreds of processes. Other tests run each kind of job.
    monkeypatch.setattr(JobManager, "start_job", lambda _, kind, function: BackgroundJob(1, kind))
    client = start_server(album_library)
    schema = schemathesis.openapi.from_dict(client.get("/openapi.json").json())
    headers = {"Authorization": client.headers["Authorization"]}
    checks = [not_a_server_error, response_schema_conformance]
    status_codes = set()

    def send_request(case):
        response = case.call_and_validate(client.server_url, headers=headers, checks=checks)
        status_codes.add(response.status_code)

    for parse_result in schema.get_all_operations():
        operation = parse_result.ok()
        case_strategy = operation.as_strategy()
        if operation.query or operation.path_parameters or operation.body:
            case_strategy |= operation.as_strategy(GenerationMode.NEGATIVE)
        run_cases = with_few_examples(given(case_strategy)(send_request))
        run_cases()
    assert status_codes >= {200, 202, 204, 400, 404, 422}
