"""The inference commands. Each imports its dependencies lazily, to keep start-up fast."""

import typer

from serving.cli import cluster, doctor, drift, embed, explain, predict, search, serve, verify

app = typer.Typer()
app.command()(predict.predict)
app.command()(search.search)
app.command()(serve.serve)
app.command()(cluster.cluster)
app.command()(verify.verify)
app.command()(explain.explain)
app.command()(embed.embed)
app.command()(drift.drift)
app.command()(doctor.doctor)
