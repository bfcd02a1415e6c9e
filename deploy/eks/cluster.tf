resource "aws_eks_cluster" "this" {
  name     = var.name
  version  = "1.34"
  role_arn = aws_iam_role.cluster.arn

  access_config {
    authentication_mode                         = "API"
    bootstrap_cluster_creator_admin_permissions = true
  }
  vpc_config {
    subnet_ids              = var.subnet_ids
    endpoint_private_access = true
    public_access_cidrs     = var.admin_cidrs
  }
  depends_on = [aws_iam_role_policy_attachment.cluster]
}

# Without this, EKS ignores NetworkPolicies.
resource "aws_eks_addon" "network" {
  cluster_name                = aws_eks_cluster.this.name
  addon_name                  = "vpc-cni"
  configuration_values        = jsonencode({ enableNetworkPolicy = "true" })
  resolve_conflicts_on_create = "OVERWRITE"
}

locals {
  node_groups = {
    services  = { type = "m6i.large", count = 2, disk_gib = 50 }
    sandboxes = { type = var.sandbox_instance_type, count = var.sandbox_nodes, disk_gib = 1000 }
  }
}

resource "aws_launch_template" "nodes" {
  for_each    = local.node_groups
  name_prefix = "${var.name}-${each.key}-"

  # One hop, so that no Pod can get the node's credentials.
  metadata_options {
    http_tokens                 = "required"
    http_put_response_hop_limit = 1
  }
  # The image formats it as XFS, which clones files, so the worker needs no btrfs.
  block_device_mappings {
    device_name = "/dev/xvda"
    ebs {
      volume_type = "gp3"
      volume_size = each.value.disk_gib
      encrypted   = true
    }
  }
}

resource "aws_eks_node_group" "this" {
  for_each        = local.node_groups
  cluster_name    = aws_eks_cluster.this.name
  node_group_name = each.key
  node_role_arn   = aws_iam_role.node.arn
  subnet_ids      = var.subnet_ids
  ami_type        = "AL2023_x86_64_STANDARD"
  instance_types  = [each.value.type]
  labels          = { "space/role" = each.key }

  launch_template {
    id      = aws_launch_template.nodes[each.key].id
    version = aws_launch_template.nodes[each.key].latest_version
  }
  scaling_config {
    min_size     = each.value.count
    desired_size = each.value.count
    max_size     = each.value.count + 1
  }
  # Keeps the api, and with it the keys, off the nodes that run untrusted code.
  dynamic "taint" {
    for_each = each.key == "sandboxes" ? [each.key] : []
    content {
      key    = "space/role"
      value  = taint.value
      effect = "NO_SCHEDULE"
    }
  }
  depends_on = [aws_iam_role_policy_attachment.node, aws_eks_addon.network]
}
