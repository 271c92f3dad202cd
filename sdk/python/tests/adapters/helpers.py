def build_call(name, /, **arguments):
    return {"name": name, "arguments": arguments}


def get_last_text(kit):
    """Returns the text of the last message that the model has received."""
    return kit.model.requests[-1]["messages"][-1]["content"]


def wait_for_approval(kit, run):
    kit.wait_for_event(run, "aaa.approval.requested")
    (approval,) = run.approvals()
    return approval
