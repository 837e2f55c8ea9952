"""Gives a DataModule local paths in place of URLs. The config and checkpoints keep the URLs."""

from taskzoo.engine.config.components import Component
from taskzoo.engine.config.request import URL_KEY
from taskzoo.io import mirrors
from taskzoo.io.urls import is_url, with_secret


def with_local_data(data: Component) -> Component:
    """Copy the roots that are URLs to this node, and return `data` with the copies' paths."""
    urls = {
        name: value
        for name, value in data.arguments.items()
        if URL_KEY.fullmatch(f"data.{name}") and is_url(value)
    }
    # Where a user's own argument takes text, the URL is for their code to read.
    ours = {name: urls[name] for name in data.path_arguments() if name in urls and data.takes_only_path(name)}
    paths = mirrors.local_paths(ours.values())
    return data.with_values(
        **{name: str(paths[url] if name in ours else with_secret(url)) for name, url in urls.items()}
    )
