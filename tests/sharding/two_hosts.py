"""`torchrun --nnodes 2` across two network namespaces of this machine: `make test-hosts`.

Each host has two ranks. They train a Llama beside one process until the link is cut, and must then
end in RankError. The namespaces and their link are private to this script, and go with it. It needs
Linux's `unshare`, `nsenter` and `ip`, and no privileges.
"""

import copy
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ADDRESSES = "192.0.2.1", "192.0.2.2"
SECONDS_TO_TRAIN, SECONDS_TO_NOTICE = 600, 90


def rank(folder):
    import torch
    from tiny_models import DATA_GLOBS, LLAMA_GLOBS, llama, tokens
    from torch.testing import assert_close

    import axloom
    from axloom.errors import RankError
    from axloom.frontend.torch.sharding import links, processes

    def loss_of(model, seed=0):
        return model(tokens(seed=seed), labels=tokens(seed=seed)).loss

    reference, mesh = llama(1, use_cache=False), axloom.Mesh(data=2, model=2)
    settings = {"mesh": mesh, "shardings": {**LLAMA_GLOBS, **DATA_GLOBS}, "fsdp": "data"}
    model = copy.deepcopy(reference)
    axloom.parallelize(model, tokens(), kwargs={"labels": tokens()}, **settings)
    used = processes.links_along(model.lm_head.weight.device_mesh)
    assert list(map(type, used)) == [links.GroupLink, links.SharedLink]
    optimisers = {each: torch.optim.SGD(each.parameters(), 0.1) for each in (model, reference)}
    for seed in range(3):
        losses = [loss_of(each, seed) for each in optimisers]
        assert_close(*losses)
        for loss, optimiser in zip(losses, optimisers.values()):
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
    for ours, theirs in zip(model.parameters(), reference.parameters()):
        assert_close(ours.full_tensor(), theirs)
    torch.distributed.barrier()
    (folder / f"trained-{os.environ['RANK']}").touch()
    try:
        end = time.monotonic() + SECONDS_TO_NOTICE
        while time.monotonic() < end:
            loss_of(model).backward()
    except RankError as error:
        (folder / f"noticed-{os.environ['RANK']}").write_text(str(error))
        # Otherwise torchrun would stop the host's other rank before that had noticed.
        wait_for(lambda: len(list(folder.glob("noticed-*"))) == mesh.size, SECONDS_TO_NOTICE)
        raise


def wait_for(condition, seconds):
    end = time.monotonic() + seconds
    while not condition() and time.monotonic() < end:
        time.sleep(0.1)
    return condition()


def hosts(folder):
    """This process's namespace is the first host, and that of a child is the second."""

    def run(*command):
        subprocess.run(command, check=True)

    def count(stage):
        return len(list(folder.glob(f"{stage}-*")))

    keeper = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(keeper, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as second:
        second.stdout.readline()
        inside = (), ("nsenter", "--net", "--target", str(second.pid))
        pair = "link0", "type", "veth", "peer", "name", "link1", "netns", str(second.pid)
        run("ip", "link", "add", *pair)
        agents, log = [], (folder / "log").open("w")
        for node, (enter, address) in enumerate(zip(inside, ADDRESSES)):
            run(*enter, "ip", "address", "add", f"{address}/24", "dev", f"link{node}")
            for device in ("lo", f"link{node}"):
                run(*enter, "ip", "link", "set", device, "up")
            command = [*enter, sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
            command += [f"--node-rank={node}", "--nproc-per-node=2", f"--local-addr={address}"]
            command += [f"--master-addr={ADDRESSES[0]}", __file__, "rank", str(folder)]
            environment = {**os.environ, "GLOO_SOCKET_IFNAME": f"link{node}"}
            agents.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        try:
            wait_for(
                lambda: count("trained") == 4 or any(each.poll() for each in agents),
                SECONDS_TO_TRAIN,
            )
            assert count("trained") == 4, (folder / "log").read_text()
            print("Four ranks on two hosts have one process's losses and weights.")
            run("ip", "link", "set", "link0", "down")
            cut = time.monotonic()
            wait_for(lambda: count("noticed") == 4, SECONDS_TO_NOTICE)
            assert count("noticed") == 4, (folder / "log").read_text()
            print(f"All raised RankError within {time.monotonic() - cut:.0f} s of the cut.")
            assert all(agent.wait(SECONDS_TO_NOTICE) for agent in agents)
        finally:
            for agent in agents:
                agent.terminate()


if __name__ == "__main__":
    if sys.argv[1:]:
        {"rank": rank, "hosts": hosts}[sys.argv[1]](Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as shared:
            private = ["unshare", "--map-root-user", "--net"]
            sys.exit(subprocess.call([*private, sys.executable, __file__, "hosts", shared]))
