import click


@click.command("list")
def listing() -> None:
    """List the suites, models and recipes."""
    from robustvit.config.named_models import named_models
    from robustvit.config.yaml_files import read_yaml, shipped_names
    from robustvit.utils.files import bundled

    def shipped(folder: str) -> dict[str, str]:
        paths = {name: bundled(folder) / f"{name}.yaml" for name in shipped_names(folder)}
        return {name: read_yaml(path)["description"] for name, path in paths.items()}

    models = {}
    for name, entry in named_models().items():
        top1 = f"top-1 {entry.top1}" if entry.top1 else ""
        parts = (entry.timm or entry.file or "downloaded by hand", top1, entry.about)
        models[name] = "; ".join(filter(None, parts))
    text = click.HelpFormatter(width=110)
    for title, entries in (
        (f"Suites, in {bundled('attacks')}", shipped("attacks")),
        ("Models", models),
        (f"Recipes, in {bundled('recipes')}", shipped("recipes")),
    ):
        with text.section(title):
            text.write_dl(list(entries.items()))
    click.echo(text.getvalue(), nl=False)
