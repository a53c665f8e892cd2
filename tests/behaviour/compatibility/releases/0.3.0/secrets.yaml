secrets:
  from-env: {env: WORD, hosts: [env.test]}
  from-file: {file: word.txt}
  from-command: {command: [echo, cherry], cache: 5m}
