"""What runs in the sandbox. It prints all that it received, and all that it can see."""

import os
import subprocess
import sys
import time
import urllib.request

s3, api, code, life = sys.argv[1:]


def run(script):
    subprocess.run(["sh", "-ec", script], check=True)


run(f"echo result > /tmp/out; /job/s5cmd --log trace --endpoint-url https://{s3} cp /tmp/out s3://data/from-a-sandbox")
for pause in (int(life) + 1, 0):
    with urllib.request.urlopen(f"https://{api}/") as reply:
        print(reply.headers, reply.read().decode())
    time.sleep(pause)
os.environ |= {"GIT_TRACE_CURL": "1", "GIT_TRACE_REDACT": "0"}
run(f"""cd /tmp; git clone -q https://{code}/acme/app.git; cd app
git -c user.name=a -c user.email=a@b.test commit -q --allow-empty -m Second; git push origin HEAD:agent/work""")
run('cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline || :; grep -rIs "" /tmp "$HOME" . || :')
