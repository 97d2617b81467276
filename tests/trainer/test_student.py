"""`train --distill`: the student approaches its teacher, and its adapter reproduces it."""

import numpy as np
import pytest
import torch
from PIL import Image

from nearshot import UsageError
from nearshot.encoders.torch_backend.model import EncoderModel
from nearshot.encoders.torch_backend.student import ADAPTER_FILENAME, StudentAdapter, apply_adapter
from nearshot.trainer.finetune.student import compute_student_loss
from tests.support.images import save_image
from tests.support.tiny_models import IMAGE_SIZE


def test_student_loss_matches_a_plain_loop():
    generator = torch.Generator().manual_seed(0)
    student, teacher, queries = torch.nn.functional.normalize(
        torch.randn((3, 5, 8), generator=generator), dim=-1
    )
    terms = []
    for student_row, teacher_row in zip(student, teacher, strict=True):
        score_errors = [float(query @ student_row - query @ teacher_row) ** 2 for query in queries]
        terms.append(1 - float(student_row @ teacher_row) + 8 / 2 * np.mean(score_errors))
    assert compute_student_loss(student, teacher, queries) == pytest.approx(np.mean(terms))


def test_distilled_student_approaches_its_teacher_and_serves_searches(
    library, tiny_model, tmp_path
):
    paths = [save_image(tmp_path / f"photos/{seed}.jpg", seed) for seed in range(120)]
    library.index(tmp_path / "photos")
    verdict = library.train(distill=True, epochs=20, lr=3e-3)

    assert not verdict.promoted
    assert 1 - verdict.after["teacher_cosine"] < 0.8 * (1 - verdict.before["teacher_cosine"])
    assert "teacher_cosine" in verdict.report.read_text()

    student_directory = verdict.report.parent
    saved_student = EncoderModel.load(student_directory)
    adapter = StudentAdapter.load(student_directory / ADAPTER_FILENAME)
    rebuilt_student = apply_adapter(EncoderModel.load(tiny_model), adapter)
    assert saved_student.transform == rebuilt_student.transform
    assert adapter.image_size == saved_student.transform.height == IMAGE_SIZE // 2
    torch.testing.assert_close(saved_student.state_dict(), rebuilt_student.state_dict())

    library.use_model(verdict.model)
    assert library.search(like=paths[0].read_bytes(), limit=1)[0].path == paths[0]
    assert len(library.search("a dog", limit=3)) == 3
    student_cosines = []
    teacher = EncoderModel.load(tiny_model)
    for path in paths[:20]:
        with torch.no_grad():
            embeddings = [
                model(torch.tensor(model.transform(Image.open(path)))[None])
                for model in (saved_student, teacher)
            ]
        student_cosines.append(float(embeddings[0] @ embeddings[1].T))
    assert np.mean(student_cosines) > verdict.after["teacher_cosine"] - 0.02


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "at least 8"), ({"scratch": True}, "--scratch"), ({"loss": "clip"}, "--loss")],
)
def test_distill_rejects_an_empty_library_and_unused_options(library, options, message):
    with pytest.raises(UsageError, match=message):
        library.train(distill=True, **options)
