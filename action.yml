name: egressgate
description: Run a script in a sandbox that reaches only what your policy allows, and list its refusals in the job summary

inputs:
  run:
    description: The script. It runs under bash, and stops at its first failure.
    required: true
  policy:
    description: The policy file.
    default: egress.yaml
  policy-from:
    description: Where a pull request's policy comes from. It is base, for its base branch, or checkout.
    default: base
  token:
    description: The token with which the base branch is fetched. The script never gets it.
    default: ${{ github.token }}
  working-directory:
    description: The folder that the paths of the other inputs start from.
    default: .
  workspace:
    description: The folder to show at /workspace, as DIR, DIR:rw, DIR:review or DIR:direct. If this is empty there is none.
    default: .:rw
  env:
    description: The script's variables, one on each line. NAME passes on the job's value, and NAME=VALUE sets one.
    default: ""
  timeout:
    description: How long the script may take.
    default: 30m
  fail-on-refusal:
    description: Whether a refusal fails a step that would have passed.
    default: "false"
  backend:
    description: process, which uses the runner's own programs, or docker.
    default: process
  image:
    description: The image, for the docker back end.
    default: ""
  flags:
    description: More flags for `egressgate run`, quoted as in a shell.
    default: ""

outputs:
  refused:
    description: How many destinations were refused.
    value: ${{ steps.contained.outputs.refused }}
  refusals-file:
    description: The path of a JSON file that lists them. The script chose the names in it.
    value: ${{ steps.contained.outputs.refusals-file }}

# No script below holds an expression, since its value would become code. Values arrive as variables.
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v5
      with:
        python-version: "3.13"
        update-environment: false

    - id: install
      name: Install egressgate, outside the workspace
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        venv="$RUNNER_TEMP/egressgate"
        if [ ! -x "$venv/bin/egressgate" ]; then
          "$PYTHON" -I -m venv --clear "$venv"
          pip=("$venv/bin/python" -I -m pip install --quiet --disable-pip-version-check --no-deps)
          "${pip[@]}" --require-hashes --requirement "$GITHUB_ACTION_PATH/requirements/runtime.lock"
          "${pip[@]}" "$GITHUB_ACTION_PATH"
        fi

    - id: bubblewrap
      name: Let bubblewrap make namespaces
      if: inputs.backend == 'process'
      shell: bash
      run: |
        apt_install() {
          sudo apt-get update -qq
          sudo DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$1"
        }
        command -v bwrap >/dev/null || apt_install bubblewrap
        # Ubuntu 24.04 refuses user namespaces to a program with no AppArmor profile. This gives one to bwrap alone.
        if [ "$(sysctl -ne kernel.apparmor_restrict_unprivileged_userns)" = 1 ] &&
          ! bwrap --unshare-all --ro-bind / / true 2>/dev/null; then
          apt_install apparmor-profiles
          sudo apparmor_parser --replace /usr/share/apparmor/extra-profiles/bwrap-userns-restrict
        fi

    - id: contained
      name: Run the script contained
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        INPUT_RUN: ${{ inputs.run }}
        INPUT_POLICY: ${{ inputs.policy }}
        INPUT_POLICY_FROM: ${{ inputs.policy-from }}
        INPUT_TOKEN: ${{ inputs.token }}
        INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}
        INPUT_WORKSPACE: ${{ inputs.workspace }}
        INPUT_ENV: ${{ inputs.env }}
        INPUT_TIMEOUT: ${{ inputs.timeout }}
        INPUT_FAIL_ON_REFUSAL: ${{ inputs.fail-on-refusal }}
        INPUT_BACKEND: ${{ inputs.backend }}
        INPUT_IMAGE: ${{ inputs.image }}
        INPUT_FLAGS: ${{ inputs.flags }}
      run: exec "$RUNNER_TEMP/egressgate/bin/python" -I -m egressgate.integrations.github_action
