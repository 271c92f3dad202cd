# yaml-language-server: $schema=../../docs/schemas/agent.json
# $ runlog run self_consistency.yaml 'What do three kettles at 40 euros cost with 10% off?'
# 108
name: reckoner
algorithm: self_consistency
model: demo/reckoner
n: 5
