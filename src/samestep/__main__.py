from samestep.cli.main import app

app(prog_name="samestep")
