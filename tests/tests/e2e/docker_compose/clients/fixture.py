"""Uses testcontainers' DockerCompose as a project's tests would."""

import subprocess
import urllib.request

from testcontainers.compose import DockerCompose

compose = DockerCompose(".", compose_file_name="compose.yaml", env_file="test.env", profiles=["extra"], pull=True)
with compose:
    assert sorted(container.Service for container in compose.get_containers()) == ["extra", "web"]
    web = compose.get_container("web")
    assert (web.State, web.Health) == ("running", "healthy"), web

    host, port = compose.get_service_host_and_port("web", 80)
    with urllib.request.urlopen(f"http://{host}:{port}/", timeout=30) as answer:
        assert answer.read() == b"from-env-file\n"

    assert compose.exec_in_container(["echo", "inside"], "web") == ("inside\n", "", 0)
    try:
        compose.exec_in_container(["sh", "-c", "exit 3"], "web")
        raise AssertionError("a failed command must raise")
    except subprocess.CalledProcessError as error:
        assert error.returncode == 3

    assert "serving" in compose.get_logs("web")[0]
    assert compose.get_config()["services"]["web"]["environment"] == {"WORD": "from-env-file"}
    assert compose.get_config(path_resolution=False, normalize=False, interpolate=False)["services"]["web"]

    compose.stop(down=False)
    assert compose.get_containers() == []
    assert [container.State for container in compose.get_containers(include_all=True)] == ["exited", "exited"]
    compose.start()
    assert len(compose.get_containers()) == 2

assert compose.get_containers(include_all=True) == []
