"""What an operator sees when the model's API refuses the key of one handler among healthy ones."""

from tests.e2e.commands.terminal import Shell
from tests.harness import eventually
from tests.harness.sessions import ending, failed
from turnpike_dev.environment import agent_environment


def test_doctor_and_top_name_the_handler_whose_key_is_refused(pooled, add_handlers, claude, tmp_path):
    pool, bad = add_handlers(env={"ANTHROPIC_API_KEY": "revoked"})
    pooled.model.refuse(lambda request: "revoked" in str(request.headers), 401)
    assert ending(claude.run(pool=pool)) == failed("auth_failed")
    shell = Shell(tmp_path, pooled.settings | {"agents": "claude"})
    problem = f"claude on {bad.name}: the model's API refused this handler's login"

    eventually(lambda: any(found["name"] == bad.name and found["problems"] for found in shell.json("top")["handlers"]))

    assert problem in shell.run("top").out
    doctor = shell.start("doctor", env=agent_environment(shell.home, pooled.model.url))
    doctor.wait_for(f"! handlers  {problem}")
    doctor.wait_for(" warning")
    shell.close()
