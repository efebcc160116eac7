import shutil
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def test_the_example_notebook_runs_on_the_real_model(shared_data, hub_resnet):
    shutil.copytree(shared_data / "imagenet-folders", "photos")
    book = nbformat.read(Path(__file__).parents[2] / "examples/hugging_face.ipynb", 4)
    NotebookClient(book, timeout=300).execute()
    outputs = [output for cell in book.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    shown = [output["data"] for output in outputs if output["output_type"] == "execute_result"]
    assert "(8, 3, 224, 224), changed by up to 1/255" in printed
    clean, attacked = (int(printed.split(f"{n}: ")[1][0]) for n in ("Clean", "Adversarial"))
    assert clean >= 6 and attacked <= clean - 3
    assert "PGD-7" in shown[0]["text/html"] and "prediction_name" in shown[2]["text/html"]
    assert "image/png" in shown[3] and Path("accuracy.pdf").exists()
    assert f"ResNet-50 & {100 * clean / 8:.1f} & " in Path("table.tex").read_text()
