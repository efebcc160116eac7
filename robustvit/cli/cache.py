import time

import click


@click.command()
@click.argument("action", type=click.Choice(["list", "clear"]), default="list")
def cache(action: str) -> None:
    """List or clear the cache of images crafted for transfer."""
    from robustvit.evaluation.execute.cache_store import CAP_VARIABLE, CacheStore

    store = CacheStore()
    if action == "clear":
        click.echo(f"Removed {store.clear() / 1e6:,.1f} MB from {store.folder}.")
        return
    entries = store.listings()
    for entry in entries:
        day = time.strftime("%Y-%m-%d", time.localtime(entry.last_used))
        click.echo(f"{day} {entry.images:>7,} images {entry.size / 1e6:>9,.1f} MB  {entry.title}")
    size = sum(entry.size for entry in entries)
    limit = f"{store.cap / 1e9:g} GB (${CAP_VARIABLE})"
    click.echo(f"{size / 1e6:,.1f} MB of at most {limit}, in {store.folder}.")
