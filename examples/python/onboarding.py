"""A durable function: `python onboarding.py`. Kill it at any moment, and run it again."""

import asyncio
import random
from dataclasses import dataclass

import runlog

app = runlog.App()


@dataclass
class Account:
    email: str
    number: int


def create_account(email: str) -> Account:
    print(f"Creating an account for {email}")
    return Account(email, random.randrange(10_000))


async def provision_service(service: str, account: Account) -> None:
    print(f"Provisioning {service} for account {account.number}")


@app.function
async def onboard(ctx: runlog.Context, email: str) -> str:
    account = await ctx.step("create_account", create_account, email)
    async with asyncio.TaskGroup() as group:
        for service in ("mail", "storage"):
            group.create_task(ctx.step("provision", provision_service, service, account))
    try:
        # Three days would work as well: a run that waits needs no process.
        async with asyncio.timeout(2):
            # runlog signal onboard-ann acme.profile_completed
            await ctx.signal("acme.profile_completed")
        prompt = f"Write a welcome for {account.email}."
    except TimeoutError:
        prompt = f"Write a welcome that reminds {account.email} to complete the profile."
    return (await ctx.ask(prompt, model="demo/any")).text


if __name__ == "__main__":
    print(app.run_sync(onboard, {"email": "ann@example.com"}, run_id="onboard-ann").text)
